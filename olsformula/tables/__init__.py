"""The table model, and its rendering as text, Markdown, HTML and LaTeX."""

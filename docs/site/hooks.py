"""MkDocs hooks."""

from markdown import Extension


class NoRawHtml(Extension):
    """Examples are full of text such as <think> and <image>, which a browser would take for tags and hide."""

    def extendMarkdown(self, md):
        md.preprocessors.deregister("html_block")
        md.inlinePatterns.deregister("html")


def on_config(config):
    # First, since mkdocstrings renders docstrings with the extensions that it finds here.
    config.markdown_extensions.insert(0, NoRawHtml())

"""What `mkdocs.yml` adds to Markdown and to the reading of the source."""

import griffe
import markdown


class NoRawHtml(markdown.Extension):
    """Examples are full of text such as <think> and <image>, which a browser would take for tags and hide."""

    def extendMarkdown(self, md):
        md.preprocessors.deregister("html_block")
        md.inlinePatterns.deregister("html")


class OwnProperties(griffe.Extension):
    """The loader's `_Reading` makes a property, which would be shown as a method."""

    def on_function_instance(self, *, func, **_):
        if any(decorator.callable_path.endswith("._Reading") for decorator in func.decorators):
            reading = griffe.Attribute(func.name, annotation=func.returns, docstring=func.docstring)
            reading.labels.add("property")
            func.parent.set_member(func.name, reading)


def on_config(config):
    # First, since mkdocstrings renders docstrings with the extensions that it finds here.
    config.markdown_extensions.insert(0, NoRawHtml())

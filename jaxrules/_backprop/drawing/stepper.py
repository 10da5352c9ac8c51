"""The drawing as HTML that steps through the backward pass, with no script.

It is the whole picture, and over it nested `<details>`. The outermost covers it with the forward
pass alone, and each further one, whose summary lies over a card, paints that card back. Images,
`<details>` and inline positions are what Jupyter leaves of an untrusted notebook, and a viewer that
strips even those styles still shows the picture. Nothing has an id, so a page may hold any number
of walks. The narrow drawing fits anywhere, so it is the one that needs no style sheet.
"""

import base64

from jaxrules._backprop.drawing import shapes
from jaxrules._backprop.drawing.layout import Drawing
from jaxrules._backprop.drawing.shapes import INKS, Box, escaped

_BARE = "margin:0;padding:0;border:0;box-shadow:none;background:transparent"
# A site's theme may give every summary an icon. A window with room gets the wide drawing.
_STYLE = (
    "<style>.jaxrules-walk summary::before,.jaxrules-walk summary::after"
    "{display:none!important}@media(min-width:720px){"
    "div.jaxrules-walk{display:none!important}div.jaxrules-walk[hidden]{display:block!important}"
    "}</style>"
)
_BUTTON = (
    f"display:list-item;color:{INKS['ink']};"
    "font-family:sans-serif;font-size:12px;font-weight:normal;line-height:20px;white-space:nowrap;"
    "padding:0 10px;border:1px solid #c5ccd3;border-radius:6px;background:#f6f8fa"
)


def as_html(narrow: Drawing, wide: Drawing) -> str:
    return _figure(narrow, is_hidden=False) + _figure(wide, is_hidden=True) + _STYLE


def _figure(drawing: Drawing, is_hidden: bool) -> str:
    picture = _image(drawing.svg(), drawing.label, "display:block")
    style = f"position:relative;padding:0;width:{drawing.width}px;max-width:100%"
    attributes = f'hidden style="display:none;{style}"' if is_hidden else f'style="{style}"'
    steps = _steps(drawing) if drawing.reveals else ""
    return f'<div class="jaxrules-walk" {attributes}>{picture}{steps}</div>'


def _steps(drawing: Drawing) -> str:
    reveals = drawing.reveals
    questions = [*(each.question for each in reveals), ""]
    summaries = [f'<summary style="{_at(drawing.foot, drawing)};{_BUTTON}">Step through</summary>']
    layers = [drawing.forward]
    for each in reveals:
        box, title = each.box, escaped(f"Show or hide {each.asks or 'this step'}")
        size = f"width:{box.width / drawing.width:.2%};height:{box.height / drawing.height:.2%}"
        summaries.append(
            f'<summary title="{title}" style="{_at(box, drawing)};{size};display:block;'
            f'overflow:hidden;color:transparent">{title}</summary>'
        )
        layers.append(each.elements)
    opened = ""
    for summary, layer, question in zip(summaries, layers, questions, strict=True):
        svg = shapes.document(drawing.width, drawing.height, [*layer, question])
        image = _image(svg, "", "position:absolute;left:0;top:0")
        opened += f'<details style="{_BARE}">{summary}{image}'
    return opened + "</details>" * len(layers)


def _at(box: Box, drawing: Drawing) -> str:
    return (
        f"{_BARE};position:absolute;z-index:1;cursor:pointer;min-height:0;"
        f"left:{box.left / drawing.width:.2%};top:{box.top / drawing.height:.2%}"
    )


def _image(svg: str, label: str, style: str) -> str:
    data = base64.b64encode(svg.encode()).decode()
    return (
        f'<img alt="{escaped(label)}" style="{_BARE};{style};width:100%;height:auto" '
        f'src="data:image/svg+xml;base64,{data}">'
    )

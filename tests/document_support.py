"""Small documents for the tests of the readers."""

import io

import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, NumberObject
from reading_support import as_zip

SCAN = object()


def _dictionary(**entries):
    named = {key: NameObject(value) if isinstance(value, str) else value for key, value in entries.items()}
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in named.items()})


def as_pdf(*pages, password=None):
    """A page is its lines, the bytes that draw it, or SCAN."""
    writer = pypdf.PdfWriter()
    for content in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        font = _dictionary(Subtype="/Type1", BaseFont="/Helvetica", Encoding="/StandardEncoding")
        resources = _dictionary(Font=_dictionary(F=font))
        if content is SCAN:
            image, one = DecodedStreamObject(), NumberObject(1)
            image.set_data(b"\0")
            image.update(_dictionary(Subtype="/Image", Width=one, Height=one, ColorSpace="/DeviceGray"))
            resources.update(_dictionary(XObject=_dictionary(I=writer._add_object(image))))
            content = b"/I Do"
        elif isinstance(content, str):
            lines = "".join(f"({line}) Tj 0 -14 Td " for line in content.splitlines())
            content = f"BT /F 12 Tf 50 700 Td {lines}ET".encode()
        stream.set_data(content)
        page.update(_dictionary(Resources=resources, Contents=writer._add_object(stream.flate_encode())))
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(out := io.BytesIO())
    return out.getvalue()


def as_epub(chapters, spine, extra=None):
    items = "".join(
        f'<item id="{at}" href="{name.replace(" ", "%20")}" media-type="application/xhtml+xml"/>'
        for at, name in enumerate(chapters)
    )
    order = "".join(f'<itemref idref="{at}"/>' for at in spine)
    page = '<?xml version="1.0"?><html><head><title/></head><body>{}</body></html>'
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="b/c.opf"/></container>',
        "b/c.opf": f'<package xmlns="urn:opf"><manifest>{items}</manifest><spine>{order}</spine></package>',
    }
    return as_zip(files | {f"b/{name}": page.format(body) for name, body in chapters.items()} | (extra or {}))

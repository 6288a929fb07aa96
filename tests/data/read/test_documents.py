"""PDF, Word, EPUB, web pages and notebooks give their text, and name what they leave out."""

import gzip
import io
import json
import random
import sys
from email.message import EmailMessage

import docx
import pytest
from document_support import SCAN, as_epub, as_pdf
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from reading_support import as_csv, as_tar, as_zip, refusal, survey, texts, write, write_tree

from snuglm.config.reading import Reading
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents

LINES = ["The ferry leaves at nine.", "It is back by dusk."]
TEXT = "\n".join(LINES)
BODY = "".join(f"<p>{line}</p>" for line in LINES)
PAGE = "<!DOCTYPE html><html><head><title>Site</title><style>p{{}}</style></head><body>{}</body></html>"
MENUS = "<nav><a href=/>Home</a></nav>{}<footer>Imprint</footer><script>track()</script>"


def saved(document):
    document.save(out := io.BytesIO())
    return out.getvalue()


def as_docx(*lines):
    document = docx.Document()
    for line in lines:
        document.add_paragraph(line)
    return saved(document)


def as_mhtml(page, charset="utf-8"):
    message = EmailMessage()
    message["From"] = "<Saved by Blink>"
    message.set_content(page, "html", charset, "quoted-printable")
    message.add_related(b"GIF89a", "image", "gif")
    return b"From: <Saved by Blink>\n" + message.as_bytes().partition(b"\n")[2]


def as_notebook(*cells):
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


FORMS = {
    "a.pdf": as_pdf(*LINES),
    "a.docx": as_docx(*LINES),
    "a.epub": as_epub({"one.xhtml": BODY}, [0]),
    "a.html": PAGE.format(MENUS.format(BODY)).encode(),
    "a.mhtml": as_mhtml(PAGE.format(MENUS.format(BODY))),
    "a.ipynb": as_notebook({"cell_type": "markdown", "source": TEXT.splitlines(True)}).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_document_gives_the_same_text_wherever_it_lies(tmp_path, name):
    content = FORMS[name]
    places = {
        name: content,
        name.upper(): content,
        "no_extension": content,
        f"{name}.gz": gzip.compress(content),
        "a.zip": as_zip({f"in/{name}": content}),
        "a.tgz": gzip.compress(as_tar({"b.zip": as_zip({name: content})})),
    }
    for place, packed in places.items():
        assert texts(write(tmp_path / place, packed)) == [TEXT], place


def test_a_column_named_for_tables_leaves_documents_alone(tmp_path):
    write_tree(tmp_path, FORMS | {"b.csv": as_csv([{"id": 1, "remark": "Quite good."}])})
    assert texts(tmp_path, text_field="remark") == [TEXT] * len(FORMS) + ["Quite good."]


@pytest.mark.parametrize("name", sorted(FORMS.keys() - {"a.html"}))
def test_a_file_cut_short_is_refused_when_named_and_skipped_in_a_folder(tmp_path, name):
    write_tree(tmp_path, {name: FORMS[name][: len(FORMS[name]) // 2], "b.txt": "kept"})
    assert name in refusal(tmp_path / name)
    documents, skipped, notices = survey(tmp_path)
    assert documents == ["kept"] and "damaged" in skipped[name] and name in notices


@pytest.mark.parametrize("name", FORMS)
def test_damage_anywhere_gives_text_or_a_reason(tmp_path, name):
    rng = random.Random(0)
    for _ in range(10):
        content = bytearray(FORMS[name])
        content[rng.randrange(len(content))] = rng.randrange(256)
        documents, skipped, _ = survey(write_tree(tmp_path, {name: bytes(content)}))
        assert documents or name in skipped


@pytest.mark.parametrize(
    ("name", "module"),
    [("a.pdf", "pypdf"), ("a.docx", "docx.oxml"), ("a.html", "trafilatura"), ("a.epub", "lxml.html")],
)
def test_a_missing_library_gets_its_command_and_the_rest_is_read(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    write_tree(tmp_path, {name: FORMS[name], "b.txt": "kept"})
    assert "pip install '.[documents]'" in refusal(tmp_path / name)
    documents, _, notices = survey(tmp_path)
    assert documents == ["kept"] and "pip install '.[documents]'" in notices


def test_scans_are_named_with_a_warning(tmp_path):
    write_tree(tmp_path, {"part.pdf": as_pdf(LINES[0], SCAN, "", LINES[1]), "whole.pdf": as_pdf(SCAN, SCAN)})
    documents, skipped, notices = survey(tmp_path)
    assert documents == [TEXT]
    assert skipped.keys() == {"part.pdf (page 2)", "part.pdf (page 3)", "whole.pdf"}
    assert "part.pdf (page 2)" in notices and "whole.pdf" in notices and notices.count("OCR") == 2


def test_a_page_in_a_font_without_letters_is_named(tmp_path):
    documents, skipped, _ = survey(
        write_tree(tmp_path, {"a.pdf": as_pdf(TEXT, r"\001\002\003\004 \005\006")})
    )
    assert documents == [TEXT] and "font" in skipped["a.pdf (page 2)"]


def test_a_page_of_dates_is_text(tmp_path):
    assert texts(write(tmp_path / "a.pdf", as_pdf("01/05/2024 02/05/2024"))) == ["01/05/2024 02/05/2024"]


def test_a_pdf_opens_unless_it_needs_a_password(tmp_path):
    assert texts(write(tmp_path / "a.pdf", as_pdf(TEXT, password=""))) == [TEXT]
    assert "needs a password" in refusal(write(tmp_path / "b.pdf", as_pdf(TEXT, password="secret")))


def test_typesetting_is_undone_only_where_the_word_is_known(tmp_path):
    pdf = as_pdf("A harbour, a har-\nbour, a well-\nknown \\256sh")
    assert texts(write(tmp_path / "a.pdf", pdf)) == ["A harbour, a harbour, a well-\nknown fish"]


def test_bombs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.data.read.formats.streams.EXPANSION_FLOOR", 1000)
    filler = " " * 4_000_000
    for name, content in {
        "a.docx": as_zip({"word/document.xml": filler}),
        "a.epub": as_epub({"one.xhtml": filler}, [0]),
        "a.pdf": as_pdf(filler.encode()),
    }.items():
        assert "decompression limit" in refusal(write(tmp_path / name, content))
    monkeypatch.setattr("snuglm.data.read.open_file.RECORD_CHARS", 100)
    assert "which is the limit" in refusal(write(tmp_path / "a.html", FORMS["a.html"]))


def test_word_is_read_in_order_with_tables_and_tracked_changes(tmp_path):
    document = docx.Document()
    document.add_heading("Timetable")
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Ports"
    table.cell(1, 0).text, table.cell(1, 1).text = "Oban", "Mull"
    paragraph = document.add_paragraph("Sails\tat ")
    paragraph.paragraph_format.tab_stops.add_tab_stop(100)
    for change in (
        "<w:del {}><w:r><w:delText>eight</w:delText></w:r></w:del>",
        "<w:ins {}><w:r><w:t>nine</w:t></w:r></w:ins>",
        '<w:r {}><e:symEx xmlns:e="urn:symex" e:char="26F4"/></w:r>',
        "<w:r {}><w:instrText>PAGEREF x</w:instrText></w:r>",
        "<w:r {}><w:pict><w:txbxContent><w:p><w:r><w:t>Box</w:t></w:r></w:p></w:txbxContent></w:pict></w:r>",
    ):
        paragraph._p.append(parse_xml(change.format(nsdecls("w"))))
    document.sections[0].header.paragraphs[0].text = "Draft"
    documents, skipped, _ = survey(write_tree(tmp_path, {"a.docx": saved(document)}))
    assert documents == ["Timetable\n| Ports |\n| Oban | Mull |\nSails\tat nine⛴\nBox"]
    assert sorted(skipped.values()) == ["text deleted in tracked changes", "the page headers of a Word file"]


def test_an_encrypted_word_file_is_named(tmp_path):
    assert "password" in refusal(write(tmp_path / "a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"))


def test_a_book_follows_its_spine(tmp_path):
    chapters = {
        "a b.xhtml": "<h1>Two</h1><pre>if x:\n\n  y</pre><table><tr><td>1</td><td><p>2</p></td></tr></table>",
        "z.xhtml": "<p>Caf&eacute;\n  <i>au</i> lait<br/>&lt;3</p><img src='x.png'/>",
        "spare.xhtml": "<p>Spare</p>",
    }
    documents, skipped, _ = survey(write_tree(tmp_path, {"a.epub": as_epub(chapters, [1, 0, 1])}))
    assert documents == ["Café au lait\n<3\n\nTwo\nif x:\n\n  y\n| 1 | 2 |"]
    assert skipped.keys() == {"a.epub (b/z.xhtml)", "a.epub (b/spare.xhtml)"}


def test_drm_is_named_and_locked_fonts_are_no_obstacle(tmp_path):
    def book(locked):
        listing = f'<encryption><CipherReference URI="b/{locked}"/></encryption>'
        return write(
            tmp_path / "a.epub", as_epub({"c.xhtml": BODY}, [0], {"META-INF/encryption.xml": listing})
        )

    assert texts(book("font.otf")) == [TEXT]
    assert "DRM" in refusal(book("c.xhtml"))


def test_a_long_page_gives_its_article_without_what_surrounds_it(tmp_path):
    lines = [f"On day {day} the ferry left at nine, and was back by dusk." for day in range(20)]
    article = "".join(f"<p>{line.replace('ferry ', '<b>ferry</b>' + chr(10))}</p>" for line in lines)
    article += "<h2><a id=end></a>Sources</h2><p>See <a href=/a>the harbour master's timetable</a>.</p>"
    lines += ["Sources", "See the harbour master's timetable."]
    links = "".join(f"<li><a href=/{at}>Other story {at}</a></li>" for at in range(9))
    body = f"<div class=top><ul>{links}</ul></div><article><h1>Log</h1>{article}</article>"
    body += f"<div class=related>{links}</div>"
    documents, skipped, _ = survey(write_tree(tmp_path, {"a.html": PAGE.format(MENUS.format(body))}))
    assert documents == ["\n".join(["Log", *lines])]
    assert "menus" in skipped["a.html (in part)"]


def test_a_page_that_a_script_draws_is_named(tmp_path):
    documents, _, notices = survey(write_tree(tmp_path, {"a.html": PAGE.format("<script>draw()</script>")}))
    assert not documents and "no main text" in notices


def test_pages_in_other_encodings(tmp_path):
    line = "Паром уходит в девять часов утра и возвращается в гавань вечером."
    page = f'<html><head><meta charset="windows-1251"></head><body><p>{line}</p></body></html>'
    files = {
        "a.html": page.encode("cp1251"),
        "b.html": page.encode("utf-16"),
        "c.mht": as_mhtml(page, "koi8-r"),
    }
    assert texts(write_tree(tmp_path, files)) == [line] * 3


@pytest.mark.parametrize("pack", [None, as_zip, as_tar])
def test_html_is_code_in_a_program_and_a_page_beside_its_own_scripts(tmp_path, pack):
    def read(name, files):
        return texts(write(tmp_path / name, pack(files)) if pack else write_tree(tmp_path / name, files))

    page = FORMS["a.html"].decode()
    assert read("program", {"a.py": "run()", "templates/a.html": page}) == ["run()", page]
    assert "is read as code" in survey(tmp_path / "program")[2]
    assert read("saved", {"a.html": page, "a_files/b.js": "run()", "a_files/c.html": "<p>Buy</p>"}) == [TEXT]
    assert read("manual", {"a.html": page, "style.css": "p{}"}) == [TEXT, "p{}"]
    assert read("marked", {"a.html": "<!-- saved from url=(0001)x -->" + page, "b.py": "run()"})[0] == TEXT


def test_no_records_reads_markup_as_it_stands(tmp_path):
    for name in ("a.html", "a.ipynb"):
        assert texts(write(tmp_path / name, FORMS[name]), records=False) == [FORMS[name].decode()]


def test_a_notebook_gives_its_cells_and_counts_its_outputs(tmp_path):
    code = {"cell_type": "code", "source": ["x = 1\n", "x"], "outputs": [{"text": "1" * 500}]}
    note = {"cell_type": "markdown", "source": "See ![plot](data:image/png;base64,QUJD)"}
    write_tree(tmp_path, {"a.ipynb": as_notebook(note, code, {"cell_type": "code", "source": []}, code)})
    log = ReadLog()
    [document] = read_documents([str(tmp_path)], Reading(), log=log)
    assert document.text == "See ![plot]()\n\nx = 1\nx\n\nx = 1\nx"
    assert log.summary() == [
        f"{tmp_path / 'a.ipynb'} (cell 2) and 1 more: the output of a notebook's cell",
        f"{tmp_path / 'a.ipynb'} (cell 1): an image in a document",
    ]
    old = {"worksheets": [{"cells": [{"cell_type": "code", "input": ["y = 2"]}]}], "nbformat": 3}
    assert texts(write(tmp_path / "old.ipynb", json.dumps(old))) == ["y = 2"]

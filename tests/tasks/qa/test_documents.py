import gzip
import os
from pathlib import Path

import pytest

from evenbatch.tasks import qa

from support.synthetic_documents import PICTURE, docx, lines, pdf, run
from support.synthetic_qa import READER, SHORT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(files):
        for name, content in files.items():
            Path("in", name).parent.mkdir(parents=True, exist_ok=True)
            Path("in", name).write_bytes(content.encode() if isinstance(content, str) else content)
        return "in"

    return folder


def test_a_folder_gives_each_document_once_and_names_the_other_files(folder, caplog):
    texts = {"a": b"\xef\xbb\xbfone\r\ntwo", "b": "né".encode("utf-16"), "c.gz": gzip.compress(b"six"), "empty": b""}
    others = {"d.png": b"\x89PNG", "e.bin": b"PK\3\4\0\0", "~$f.docx": b"lock", "g_files/app.js.download": b"var ten"}
    folder(texts | others | {".git/HEAD": "ten", "g.html": "<p>up"})
    Path("in/loop").symlink_to(Path("in").absolute())
    os.mkfifo("in/pipe")
    expected = {"in/a": "one\ntwo", "in/b": "né", "in/c.gz": "six", "in/empty": "", "in/g.html": "up"}
    assert qa.read_documents(["in", Path("in/a").absolute()]) == expected
    assert "Left out 5 files" in caplog.text and all(name in caplog.text for name in [*others, "pipe"])
    for name, message in (("e.bin", "not a text file"), ("empty", "no text in")):
        with pytest.raises(ValueError, match=message):
            qa.read_documents(f"in/{name}")


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<title>x</title><script>a = 'Test'</script><style>p{}</style><p>Ren&eacute;e O&#39;B<!-- x -->", "Renée O'B"),
        ("<p><b>M</b>aria <a href='/x'>Lopez</a>.</p><p>Next<br>line", "Maria Lopez. Next line"),
        ("<p hidden>a</p>b<p style='display: none'>c</p><template>d</template><noscript>e</noscript>", "b"),
        ("<table><tr><td>one<br>two</td><td>six<br>ten</td></tr><tr><th>up</table>", "one two six ten up"),
        ("<dl><dt>Name</dt><dd>Zoë</dd></dl><section>a</section><section>b</section>", "Name Zoë a b"),
        ("<meta charset=iso-8859-1><p>Renée\u2019s".encode("cp1252"), "Renée\u2019s"),
        ("<p>Renée is".encode("cp1252"), "Renée is"),
        pytest.param("<p>" + " " * 2**21 + "Renée", "Renée", id="UTF-8 far from the start"),
        ("<p>图书<i>馆".encode("utf-16"), "图书馆"),
        ("<?xml version='1.0' encoding='utf-8'?><html><body>" + "<font>" * 400 + "deep", "deep"),
    ],
)
def test_html_is_the_text_that_it_shows(folder, page, text):
    assert qa.read_documents(folder({"a.HTML": page}))["in/a.HTML"].split() == text.split()


def test_html_is_known_by_its_start_and_a_text_about_tags_is_not(folder):
    files = {"page": "\n<!DOCTYPE html><p>one", "notes.txt": "Write <b> for bold."}
    assert qa.read_documents(folder(files)) == {"in/notes.txt": files["notes.txt"], "in/page": "one"}


def test_docx_has_its_tables_and_its_tracked_changes_accepted(folder):
    changed = f"<w:del><w:r><w:delText>Bob</w:delText></w:r></w:del><w:ins>{run('Ren')}</w:ins>{run('ée &lt;b&gt;')}"
    cells = "".join(f"<w:tc><w:p>{run(text)}</w:p></w:tc>" for text in ("one", "two"))
    body = f"<w:p>{changed}<w:r><w:br/></w:r>{run('signed')}</w:p><w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    text = qa.read_documents(folder({"a.docx": docx(body)}))["in/a.docx"]
    assert text.split() == ["Renée", "<b>", "signed", "one", "two"]


def test_an_answer_in_a_pdf_has_its_page(folder, caplog):
    pages = lines("one two"), "", PICTURE, lines("Blue ten", "six")
    documents = qa.read_documents(folder({"a.pdf": pdf(*pages), "b.txt": "one red"}))
    assert documents["in/a.pdf"] == "one two\n\f\n\f\n\fBlue ten\nsix\n\f" and "such as page 3" in caplog.text
    answers = qa.ask("what?", documents, *qa.load(READER), SHORT, top=2)
    assert {(answer.answer, answer.page) for answer in answers} == {("Blue", 4), ("red", None)}


def test_a_word_that_a_pdf_breaks_over_two_lines_is_whole(folder):
    documents = qa.read_documents(folder({"a.pdf": pdf(lines("Renée is the man-", "ager here"))}))
    assert documents["in/a.pdf"].split() == ["Renée", "is", "the", "manager", "here"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\nRenée".encode("cp1252"), "line 2: .* UTF-8"),
        ("a.html", "<meta charset=utf-8><p>Renée is".encode("cp1252"), "not valid utf-8"),
        ("a.html", "<div>" * 5000 + "deep", "nested"),
        ("a.pdf", b"%PDF-1.7 a", "cannot be read as PDF"),
        ("a.pdf", pdf(PICTURE, PICTURE, lines("Scanned")), "2 of its 3 pages .* OCR"),
        ("a.docx", b"PK\3\4\0\0", "cannot be read as DOCX"),
        ("a.docx", docx("<w:p>"), "cannot be read as DOCX"),
        ("a.doc", b"\xd0\xcf\x11\xe0\0", "Save it as PDF"),
        ("a", b"{\\rtf1 one}", "Save it as PDF"),
    ],
    ids=range(9),
)
def test_a_document_that_cannot_be_read_is_refused_unless_it_may_be_skipped(folder, caplog, name, content, message):
    folder({name: content, "b.txt": "two"})
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}.*--skip-unreadable"):
        qa.read_documents("in")
    assert qa.read_documents("in", skip_unreadable=True) == {"in/b.txt": "two"} and f"in/{name}" in caplog.text
    with pytest.raises(ValueError, match=message):
        qa.read_documents(["in", f"in/{name}"], skip_unreadable=True)


def test_a_small_docx_that_unpacks_to_too_much_is_refused(folder):
    with pytest.raises(ValueError, match="bytes of XML"):
        qa.read_documents(folder({"a.docx": docx(" " * 2**26)}))


def test_a_script_does_not_answer_for_a_real_reader(data, folder):
    page = "<script>const guest = 'The cook is Nobody Yet';</script><p>The cook is <a href=/x>Zo&euml; D&#39;Arcy</a>."
    loaded = qa.load("distilbert/distilbert-base-cased-distilled-squad")
    assert qa.ask("Who is the cook?", qa.read_documents(folder({"a.html": page})), *loaded)[0].answer == "Zoë D'Arcy"


def test_a_mail_is_read_unless_its_text_is_encoded(folder):
    assert "Maria" in qa.read_documents(folder({"a.eml": "Subject: Who\n\nMaria"}))["in/a.eml"]
    with pytest.raises(ValueError, match="encoded parts"):
        qa.read_documents(folder({"a.eml": "Content-Transfer-Encoding: base64\n\nTWFyaWE="}))

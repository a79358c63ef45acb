import pytest

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings

clean_text = Cleaner(CleaningSettings()).clean_text
REPLY = (
    '<div dir="ltr">It works.<div class="gmail_signature">Ann Lee</div></div><div class="gmail_quote">'
    "On 5 Mar 2024 at 09:12, Bo wrote:<blockquote><p>Try</p><p>again</p></blockquote></div>"
)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("<!DOCTYPE html><title>T</title><style>p{}</style><h1>A</h1><p>b\n  c<script>x<y</script>", "A\n\nb c"),
        ("<p>a &lt; b &amp;&nbsp;c, <b>bo</b>ld<!-- <p>no</p> --></p>", "a < b & c, bold"),
        ("line one<br>line two", "line one\nline two"),
        ("Click <b>Save</b> twice", "Click Save twice"),
        ('<ul><li title="a > b">one<li>two</ul><table><tr><td>1<td>2</table>', "one\ntwo\n\n1 2"),
        ("<p>Code:</p><pre>if a:\n    b()\n\nc()</pre>", "Code:\n\nif a:\n    b()\n\nc()"),
        ("<p>It says</p><blockquote>No disk</blockquote><p>Why?</p>", "It says\n\n> No disk\n\nWhy?"),
        ("<p>Write to ann&#64;example.com</p>", "Write to [EMAIL]"),
        ("<p>if a <b and c</p><p>1 < 2</p>", "if a\n\n1 < 2"),
        ("<h1>A</h1>\n<script>var a;\n\nvar b;</script>\n<p>One.\n\nTwo.</p>", "A\n\nOne. Two."),
        ('<div class="MsoNormal">It reads</div><blockquote>No disk</blockquote>', "It reads\n\n> No disk"),
        (
            '<div>It says:<blockquote class="gmail_quote">No disk</blockquote>Why?</div>',
            "It says:\n\n> No disk\n\nWhy?",
        ),
        ('<div>I get</div><blockquote style="margin:0 0 0 40px">Error 1603</blockquote>', "I get\n\nError 1603"),
        (REPLY, "It works."),
    ],
)
def test_html_is_converted_to_text(document, expected):
    assert clean_text(document).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "The <br> tag is ignored",
        "This breaks the layout:\n<div><p>x</p></div>",
        "Use `<b>bold</b>` here",
        "<property><name>fs.default</name><value>x</value></property>",
        "List<String> a = new List<>(); if (a < b && c > d) {}",
        "[09:12] <br> hello\n[09:13] <p> hi",
        "<html> is my nickname",
        '<p align="center"><img src="a.png"></p>\n\n# Title\n\nSome words\n\n- one\n- two',
    ],
)
def test_text_that_mentions_tags_is_unchanged(text):
    assert clean_text(text).text == text


def test_html_conversion_keeps_quotes_if_mail_cleaning_is_off():
    text = Cleaner(CleaningSettings(mail=False, redact=False)).clean_text(REPLY).text
    assert text == "It works.\nAnn Lee\nOn 5 Mar 2024 at 09:12, Bo wrote:\n\n> Try\n>\n> again"

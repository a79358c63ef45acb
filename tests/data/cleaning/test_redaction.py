"""The built-in redaction rules and the recipe's patterns."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner, upgrade_cleaning_file
from stillroom.data.cleaning.hashed_literals import hash_literals
from stillroom.data.cleaning.redaction import custom_patterns
from stillroom.data.cleaning.settings import CleaningSettings

cleaner = Cleaner(CleaningSettings())


def make_cleaner(**patterns):
    return Cleaner(CleaningSettings(redact={"patterns": patterns}))


VALUES = {
    "EMAIL": "ann.o'neil+tag@mail.example.co.uk|jörg@bücher.de|ANN@EXAMPLE.COM|ann%40example.com|ann [at] example [dot] org"
    "|ann\\@example.com|ann&#64;example.com|ann @ example.com|ann\u200b@exam\xadple.com",
    "PHONE": "+1 (415) 555-0132|415.555.0132|(415) 555-0132|1-800-555-0199|415 555 0132|+44 (0)20 7946 0958|020 7946 0958"
    "|07700 900123|+49 30 901820|030/1234567|0171 1234567|0049 30 1234567|+49 (0) 89 / 123 456-78|01 23 45 67 89"
    "|06.12.34.56.78|+33 6 12 34 56 78|+33\xa06\xa012\xa034\xa056\xa078|612 34 56 78|+34 912 345 678|+91 98765 43210"
    "|+8613812345678|+81-3-1234-5678|(02) 9876 5432|+55 (11) 91234-5678|415-555-0132 ext. 12|+1.415.555.0132"
    "|415 - 555 - 0134|+1 \u202a415\u202c 555 0132",
    "CARD": "4111 1111 1111 1111|5500-0000-0000-0004|3782 822463 10005|6011000990139424|2223003122003222",
    "IBAN": "DE89 3704 0044 0532 0130 00|GB82WEST12345698765432|fr14 2004 1010 0505 0001 3m02 606|NO9386011117947",
    "IP": "192.168.0.1|10.0.0.1|8.8.8.8|203.0.113.7|172.16.0.1|2001:db8::1|fe80::1|::ffff:192.0.2.1"
    "|2001:0DB8:85A3:0000:0000:8A2E:0370:7334",
    "SECRET": "|".join(["AKIA" + "Q7" * 8, "ghp_" + "a1B" * 12, "sk-proj-" + "x9_Z" * 12, "xoxb-" + "12-aB" * 8]),
}


@pytest.mark.parametrize(
    ("value_type", "value"), [(value_type, value) for value_type in VALUES for value in VALUES[value_type].split("|")]
)
def test_values_are_replaced(value_type, value):
    for sentence in ("{}", "Please use {}.", "a\n<{}>, b", "请用{}谢谢", "Mine is {} and that is all"):
        assert cleaner.clean_text(sentence.format(value)).text == sentence.format(f"[{value_type}]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://id:a/b+c@bucket/key", "s3://[SECRET]@bucket/key"),
        ("postgres://app:p@ssw0rd@db.example.com:5432/x", "postgres://[SECRET]@db.example.com:5432/x"),
        ("redis://:hunter2@cache", "redis://[SECRET]@cache"),
        ("https://example.com:8080/u/ann@example.com", "https://example.com:8080/u/[EMAIL]"),
        ("Authorization: Bearer a1b2c3d4e5f6g7h8", "Authorization: Bearer [SECRET]"),
        ("/x?api_key=a1b2c3d4e5f6g7h8&page=2", "/x?api_key=[SECRET]&page=2"),
        ("aws_secret_access_key = " + "aB3/" * 10, "aws_secret_access_key = [SECRET]"),
        ('{"password": "letmein"}', '{"password": "[SECRET]"}'),
        ("Mein Passwort ist Sommer2024.", "Mein Passwort ist [SECRET]."),
        (
            "a\n-----BEGIN RSA PRIVATE KEY-----\n" + ("Ab1/" * 16 + "\n") * 3 + "x==\n-----END RSA PRIVATE KEY-----\nb",
            "a\n[SECRET]\nb",
        ),
        ("since 2024 4111 1111 1111 1111 123", "since 2024 [CARD] 123"),
        ("4111111111111111 12/27", "[CARD] 12/27"),
        ("BE68 5390 0754 7034 is mine", "[IBAN] is mine"),
        ("host/10.1.2.3:8020 and [2001:db8::1]:443", "host/[IP]:8020 and [[IP]]:443"),
        ("IP:2001:db8::1: refused", "IP:[IP]: refused"),
        ("\x1b[32m10.1.2.3\x1b[0m up", "[IP] up"),
        ("PW: Sommer2024!", "PW: [SECRET]"),
        ("DB_PASS=Sommer2024", "DB_PASS=[SECRET]"),
        ("Password - Summer2024!", "Password - [SECRET]"),
        ("My password was Summer2024!", "My password was [SECRET]"),
        ("password    = Summer2024!", "password    = [SECRET]"),
        ("mot de passe\xa0: Soleil2024", "mot de passe\xa0: [SECRET]"),
        ("**Password:** Summer2024!", "**Password:** [SECRET]"),
        ("<password>Summer2024</password>", "<password>[SECRET]</password>"),
        (r"{\"password\":\"Summer2024\"}", r"{\"password\":\"[SECRET]\"}"),
        ("Password:\nSummer2024!\nPhone:\n4155550134", "Password:\n[SECRET]\nPhone:\n[PHONE]"),
        ("Phone #: 4155550134, Tel.-Nr.: 1234567", "Phone #: [PHONE], Tel.-Nr.: [PHONE]"),
        ("Phone (work): 4155550134, Mob: 9876543210", "Phone (work): [PHONE], Mob: [PHONE]"),
        ("(415) 555 - 0134", "[PHONE]"),
        ("4111 - 1111 - 1111 - 1111 or 4111  1111  1111  1111", "[CARD] or [CARD]"),
        ("ping 1.2.3.4", "ping [IP]"),
        ("Phone: 5550132", "Phone: [PHONE]"),
        ("415-555-0132 415-555-0133", "[PHONE] [PHONE]"),
        ("+1 415 555 0132 24 hours a day", "[PHONE] hours a day"),
        ("+44 20 7946 0958 2024-03-05", "[PHONE] 2024-03-05"),
    ],
)
def test_value_is_replaced_in_context(text, expected):
    assert cleaner.clean_text(text).text == expected


@pytest.mark.parametrize(
    "text",
    re.split(
        r" \| |\n",
        """version 10.2.1.4 | SeaMonkey 2.53.7.1 | v1.2.3.4 | Chrome/120.0.0.0 | Revit 21.1.0.108 | 10.0.19041.1 | 1.2.3.4.5
lib-11.4.2.7.jar | 127.0.0.1 | 0.0.0.0:80 | 255.255.255.0 | Build 20240305091200 | build 415-555-0132 | HADOOP-18234
INC0012345678 | ticket #4155550132 | order 0612345678 | 2024-03-05 09:12:33,123 | 05.03.2024 09:12 | 03-05-2024 0912
1709629953 | 1709629953123 | Tue, 5 Mar 2024 09:12:00 +0100 | Main.java:123 | main.cpp:12:34 | 1920x1080 | 1920 x 1080
a::b | std::vector | Face::add | dead::beef | x[100::2] | ::1 | 12:34:56 | 00:1a:2b:3c:4d:5e | Object@1a2b3c4d | icon@2x.png
react@18.2.0 | git@example.com:a/b.git | root@box:~$ ls | @ann | 4111 1111 1111 1112 | DE00 3704 0044 0532 0130 00
550e8400-e29b-41d4-a716-446655440000 | da39a3ee5e6b4b0d3255bfef95601890afd80709 | 0.4111111111111111 | +3.14159265
blk_4111111111111111 | 1 234 567 890 | 650 000 000 | 12 100 200 3000 | 978-3-16-148410-0 | CVE-2021-44228 | 02134-1234
password = get_password() | password: required | token = self.next_token | password=${DB_PASSWORD} | password=None
AutoCAD 23.1.47.0 | --- PASS: TestParse2 | first pass: 1200 | the password was reset | Password - 2024-03-05
my password is wrong | graph::pass::Manager::run | V8: 11.4.183.29-electron.0 | 5.15.90.1-microsoft-standard
+100 000 000 rows | Visual Studio | Adobe Reader | Dijkstra's algorithm | the Mann Whitney test | Monte Carlo | Julia 1.10
2 Hard Drive bays | GPIO pin 17 | Apache Hadoop Client Runtime | Parkinson's disease | MS SQL
sk-learn-compatible-estimators | x = a + 1000000000 | application_1709629953123_0001""",
    ),
)
def test_technical_text_is_unchanged(text):
    assert cleaner.clean_text(f"We saw {text} there").changes == {}


def test_custom_pattern_wins_tie_and_overlaps_are_merged():
    custom = make_cleaner(SERIAL=r"\d{3}-\d{8}", YEAR=r"19\d\d")
    assert custom.clean_text("012-12345678, ann1987@example.com").text == "[SERIAL], [EMAIL]"
    assert custom.placeholders[:3] == ["[SERIAL]", "[YEAR]", "[SECRET]"]


@pytest.mark.parametrize("pattern", [r"K\w+", r"(?<=K)\d{,2}é", r"\d{,2}é", r"[\w-]\s\S", r"(\d)\1", r"(?i)k[^\W\d]"])
@given(text=st.text("Kké12٣ -\xa0\n", min_size=1))
def test_custom_pattern_matches_as_in_python(pattern, text):
    spans = custom_patterns.CustomPattern("X", pattern).find_spans(text)
    assert list(spans) == [match.span() for match in re.finditer(pattern, text)]


def test_catastrophic_pattern_runs_in_linear_time():
    assert make_cleaner(X=r"(a+)+b").clean_text("a" * 1_000_000 + " ab").text.endswith("a [X]")


def test_slow_lookaround_times_out_with_pattern_name(monkeypatch):
    monkeypatch.setattr(custom_patterns, "TIMEOUT_SECONDS_PER_DOCUMENT", 0.05)
    with pytest.raises(UserError, match=r"patterns\.SLOW timed out"):
        make_cleaner(SLOW=r"(a|aa)+(?=b)").clean_text("a" * 100)


@pytest.mark.parametrize("patterns", [{"X": "(a"}, {"X": "a*"}, {"two words": "a"}, {"MASK": "a"}])
def test_invalid_patterns_are_rejected(patterns):
    with pytest.raises(ValidationError):
        make_cleaner(**patterns)


def test_kinds_can_be_kept():
    keeping = Cleaner(CleaningSettings(redact={"keep": ["IP"]}))
    assert keeping.clean_text("ann@example.com 192.168.0.1").text == "[EMAIL] 192.168.0.1"
    assert "[IP]" not in keeping.placeholders


@pytest.mark.parametrize(
    "marked",
    re.split(
        r" \| |\n",
        """NAME I am «Zorbalina Quexworth». | NAME Dear Ms «O'Brien», hello | NAME hi «maria», it broke | NAME Thanks,⏎«Ann»
NAME «Ludwig van Dijk» cannot print | NAME Ask «Quexworth» please | NAME Name: «JANE QUEXWORTH» | NAME Меня зовут «Иван Петров».
NAME 我叫«王小明»，打印机坏了 | NAME «山田»様、お世話になります | NAME 안녕하세요, «김민수»입니다 | NAME اسمي «أحمد حسن» ولدي مشكلة
NAME Hello «Zoe\u0308 Mu\u0308ller», welcome | ADDRESS Ship to «14 Vexmoor Lane, Leeds LS1 4AB» today | ADDRESS «PO Box 1234»
ADDRESS It is «Hauptstraße 5, 10115 Berlin». | ADDRESS au «12 rue de la Paix» demain | ADDRESS «東京都新宿区西新宿2-8-1»です
ID SSN: «078-05-1120» | ID my account number is «５５７７９９１１» | ID DOB: «12/03/1984» | ID Mi DNI es «12345678Z».
SECRET my PIN is «4821» | SECRET CVV «737» | SECRET Cookie: sessionid=«k9x2mqpw7zr4tt81vb3n»; lang=en | SECRET Password: «sunflower»
SECRET https://x.example/reset/«9f3a1c77b2e04d5a8c6e1b0d2f4a7c91» | SECRET passphrase: «purple otter climbs ladders»
SECRET The password for the VPN is «Xk7!mq29Lp» | SECRET mysql -u root -p«Xk7mq29Lp» | SECRET 密码：«Xk7!mq29Lp»
SECRET password: «Xk7q;mq=29Lp» | SECRET <name>db.password</name><value>«Xk7mq29Lp»</value> | SECRET password="«Tr0ub4dor and 3 horses»"
PHONE «4155550134» (mobile) | PHONE 電話：«０９０－１２３４－５６７８» | PHONE رقمي «+٩٧١ ٥٠ ٧٣١ ٨٨٢٦» | CARD card «4111 1111⏎1111 1111»
EMAIL «ｈａｎａ＠ｅｘａｍｐｌｅ．ｊｐ»です | EMAIL «zorb\\_quex@vexmail.com» | EMAIL é\u200b «ann\u200b@example.com» ok""",
    ),
)
def test_marked_span_is_found_and_redaction_is_idempotent(marked):
    value_type, before, value, after = re.fullmatch(r"(\w+) (.*)«(.*)»(.*)", marked.replace("⏎", "\n"), re.S).groups()
    assert cleaner.find_personal_data(before + value + after) == [(len(before), len(before + value), value_type)]
    assert cleaner.find_personal_data(f"{before}[{value_type}]{after}") == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("口座番号はQQ 12 34 56 Cです。", "口座番号は[ID]です。"),
        ("cvv-442", "cvv-[SECRET]"),
        ("Your code is 884213.", "Your code is [SECRET]."),
        ("The code you texted me, 430603, is rejected.", "The code you texted me, [SECRET], is rejected."),
        ("Enter code 0751 to sign in", "Enter code [SECRET] to sign in"),
        ("p/w: tigerlily", "p/w: [SECRET]"),
        ("Security answer: Fluffy", "Security answer: [SECRET]"),
        ("my new password will be correcthorse99", "my new password will be [SECRET]"),
        ("I typed hunter22 as the password", "I typed [SECRET] as the password"),
        ("net use Z: /user:ann Xk7mq29Lp /persistent:no", "net use Z: /user:ann [SECRET] /persistent:no"),
        (
            "| user | Password |\n|---|---|\n| kiosk | tigerlily |\n| ci | required |",
            "| user | Password |\n|---|---|\n| kiosk | [SECRET] |\n| ci | required |",
        ),
        ("Name on card: J R HARTLEY", "Name on card: [NAME]"),
        ("cc: Bertha Blau", "cc: [NAME]"),
        ("We spoke with Yannick Le Floch today", "We spoke with [NAME] today"),
        ("@Tobias can you look?", "@[NAME] can you look?"),
        ("<table><tr><td>Name</td><td>Jibril Lagarde</td></tr></table>", "Name [NAME]"),
        ("it is for my mum, doreen", "it is for my mum, [NAME]"),
        ("I own 44 Bailiffs Cove.", "I own [ADDRESS]."),
        ("I own 936 Saint Denis.", "I own [ADDRESS]."),
        ("I own Stille Straße 9.", "I own [ADDRESS]."),
        ("Es calle carlos velo, 96.", "Es [ADDRESS]."),
    ],
)
def test_value_is_replaced_in_support_phrasing(text, expected):
    assert cleaner.clean_text(text).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "My password expires in 14 days on Windows10.",
        "The password will be required.",
        "GPIO pin 104 is high",
        "I entered my PIN and withdrew 200 from the ATM",
        "I get an error with code 50126 when I try to sign in",
        "The code returns 1603 twice",
        "Author: Unknown",
        "@Override\n@Autowired\n@Test",
        "Name Resolution failed",
        "net use Z: /user:ann /persistent:no",
        "La calle está cortada, 3 días ya.",
    ],
)
def test_sentence_with_keyword_but_no_value_is_unchanged(text):
    assert cleaner.clean_text(text).text == text


@pytest.mark.parametrize(
    "address",
    re.split(
        r" \| |\n",
        """192 Badger Bayou | 256 Yacht Bend | 87 Bay Loop | 1230 C Road | Flat 4, Morris Court | Studio 6⏎Ward Oval
650 Parc Du Ramstein | 328 Rue De La Residence Du 8 Mai | 1222 Saint-Denis | rue de Gaudin | C. Beatriz Bou 29
Calle Ntra. Sra. Del Carmen, 148 | Rúa dous de Maio, 682 | Kolonie Zur Rose 732 | Straße 44 1176 | Öhringer Weg 500
An der Schule 449 | Am alten Markt 3 | Habichtshorst 10 | Kochring 6 | 35 Roanoke Av | Sint Jansstraat 12""",
    ),
)
def test_address_without_cue_is_replaced_completely(address):
    assert (
        cleaner.clean_text(f"They sold {address.replace('⏎', '\n')} yesterday").text == "They sold [ADDRESS] yesterday"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("You asked for my SSN. It is 123456789", "You asked for my SSN. It is [ID]"),
        ("my account (X12345678) is frozen", "my account ([ID]) is frozen"),
        ("X12345678, which is my passport", "[ID], which is my passport"),
        ("the tax reference 1234567890", "the tax reference [ID]"),
        ("CIDR 10.222.0.0/16 in the mobile network", "CIDR [IP]/16 in the mobile network"),
        ("我叫王小明 and the printer is broken, 此致\n李小龙", "我叫[NAME] and the printer is broken, 此致\n[NAME]"),
    ],
)
def test_value_gets_the_placeholder_of_its_type(text, expected):
    assert cleaner.clean_text(text).text == expected


@pytest.mark.parametrize(
    "text",
    [
        "it asks for the root password\n[07:48] <kiosk> same here",
        "enter the password\n2024-03-05T09:12:33Z retrying",
        "to log in, press Ctrl+Alt+F7",
        "Invalid token, Request ID: 3YWKVBNJPNTXPJX2",
        "Client: Couldn't set up the connection",
        "Programming -> Anjuta IDE",
        "nginx: 502 Bad Gateway",
        "connected to 12 Access Points",
        "Step 10 Create Branch",
        "他们在分区赛以 23-16 获胜",
        "革兰氏阴性菌的另一个名字是什么？",
        "start.sh: Zeile 140: Speicherzugriffsfehler",
        "<Konigsberg7> still there?",
        "Android Studio 4 Project View",
        "C. Install Python 3",
        "le chemin Windows est trop long",
        "my account is 250000 rows over its quota",
    ],
)
def test_technical_text_that_resembles_a_value_is_unchanged(text):
    assert cleaner.clean_text(text).text == text


def test_name_is_redacted_where_it_is_repeated():
    text = cleaner.clean_text("My name is Zorbalina Quexworth. The badge shows Quexworth only.").text
    assert text == "My name is [NAME]. The badge shows [NAME] only."


@pytest.mark.parametrize("redact", [None, True, {}, {"patterns": None, "keep": None}])
def test_key_without_value_leaves_redaction_on(redact):
    assert Cleaner(CleaningSettings(redact=redact)).clean_text("ann@example.com").text == "[EMAIL]"


@pytest.mark.parametrize(
    "pattern",
    ["Ab|bA c", r"(?i)\bab+é", r"(?<!Ab)c\d", r"Ab\.c?", r"(?x) Ab c + # bc", r"(?P<x>Ab)\s(?P=x)", r"\x41b{1,2}"],
)
@given(parts=st.lists(st.sampled_from(["Ab", "ab", "bA", "b", "c", " ", ".", "É", "é", "1"])))
def test_hashed_pattern_matches_like_original(pattern, parts):
    clear, hashed = (custom_patterns.CustomPattern("X", source) for source in (pattern, hash_literals(pattern)))
    assert list(hashed.find_spans("".join(parts))) == list(clear.find_spans("".join(parts)))


def test_saved_settings_have_no_clear_literals_and_still_redact(tmp_path):
    make_cleaner(VIP=r"(?i)Zorbalina\s+Quexworth|王伟|078-05-\d+").save(tmp_path)
    assert not re.search(r"(?i)zorb|quex|王|738b\\|078-05", (tmp_path / "cleaning.json").read_text())
    assert Cleaner.load(tmp_path).clean_text("ZORBALINA  quexworth, 王伟, 078-05-7").text == "[VIP], [VIP], [VIP]"


def test_format_1_file_is_upgraded_without_changing_its_meaning(tmp_path):
    def load_format_1(redact):
        (tmp_path / "cleaning.json").write_text(json.dumps({"format": 1, "settings": {"redact": redact}}))
        upgrade_cleaning_file(tmp_path)
        return Cleaner.load(tmp_path)

    assert load_format_1(None).placeholders == []
    stored = load_format_1({"patterns": {"CODE": "Bluebird"}})
    assert "Bluebird" not in (tmp_path / "cleaning.json").read_text()
    assert stored.clean_text("Hi Maria, Bluebird is late").text == "Hi [NAME], [CODE] is late"
    assert stored.adapt_to_span_task().clean_text("Hi Maria, Bluebird is late").text == "Hi Maria, [CODE] is late"

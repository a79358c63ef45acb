import email
import email.policy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.mail import read_mail

clean_text = Cleaner(CleaningSettings(redact=False)).clean_text
MESSAGE = "Hello,\n\nthe export fails after the update."
ATTRIBUTION = "On Tue, 5 Mar 2024 at 09:12, Ann Lee <ann@example.com> wrote:"
OUTLOOK_HEADER = "From: Ann Lee <ann@example.com>\nSent: Tuesday, 5 March 2024 09:12\nTo: Bo\nSubject: Export"

QUOTED_REPLIES = [
    f"{ATTRIBUTION}\n> Did it work?\n>\n> > No.",
    "On Tue, Mar 5, 2024 at 9:12\u202fAM Ann Lee <\nann@example.com> wrote:\n\n> Did it work?",
    "On Tue, Mar 5, 2024 at 9:12 AM Support Team <help@example.com>\nwrote:\n\n> Did it work?",
    "On 5 March 2024, Ann Lee wrote:\n> Did it work?",
    "Ann Lee <ann@example.com> writes:\n\n> Did it work?",
    "Ann Lee wrote on 05/03/2024 09:12:\n> Did it work?",
    "2024-03-05 9:12 GMT+01:00 Ann Lee <ann@example.com>:\n> Did it work?",
    "Am 05.03.2024 um 09:12 schrieb Jörg Weiß <j@example.de>:\n> Geht es?",
    "Am Di., 5. März 2024 um 09:12 Uhr schrieb Jörg Weiß <\nj@example.de>:\n\n> Geht es?",
    "Jörg Weiß <j@example.de> schrieb am Di., 5. März 2024, 09:12:\n\n> Geht es?",
    "> Am 05.03.2024 um 09:12 schrieb Jörg <j@example.de>:\n> \n> Geht es?",
    "Le mar. 5 mars 2024 à 09:12, Zoé Roy <z@example.fr> a écrit\xa0:\n\n> Ça marche ?",
    "Le 5 mars 2024 à 09:12, Zoé Roy <z@example.fr> a\nécrit :\n> Ça marche ?",
    "El mar, 5 mar 2024 a las 9:12, Iñigo Paz (<i@example.es>)\nescribió:\n\n> ¿Funciona?",
    "El 5/3/24 a las 9:12, Iñigo Paz escribió:\n> ¿Funciona?",
    "Den tirs. 5. mar. 2024 kl. 09.12 skrev Mette Holm <m@example.dk>:\n> Virker det?",
    "ti 5. maalisk. 2024 klo 9.12 Aino Aho (a@example.fi) kirjoitti:\n> Toimiiko se?",
    "W dniu 5.03.2024 o 09:12, Jan Nowak pisze:\n> Działa?",
    "5 Mar 2024 Sal 09:12 tarihinde Can Ak <c@example.com> şunu yazdı:\n> Oldu mu?",
    "вт, 5 мар. 2024 г. в 09:12, Иван <i@example.ru>:\n> Работает?",
    "2024年3月5日(火) 9:12 田中 <t@example.jp>:\n> 動きましたか",
    "王伟 <w@example.cn> 于2024年3月5日周二 09:12写道：\n> 好了吗",
    "2024년 3월 5일 (화) 오전 9:12, 김민 <k@example.kr>님이 작성:\n> 되나요?",
    "-----Original Message-----\nFrom: Ann\nSent: Tuesday\n\nDid it work?",
    "-------- Ursprüngliche Nachricht --------\nVon: Jörg\n\nGeht es?",
    "-----Message d'origine-----\nDe : Zoé\n\nÇa marche ?",
    "-----Mensaje original-----\nDe: Iñigo\n\n¿Funciona?",
    f"{OUTLOOK_HEADER}\n\nHi Bo,\n\nDid it work?\n\nRegards,\nAnn\n\n{OUTLOOK_HEADER}\n\nTry again.",
    "________________________________\nFrom: Ann Lee\nSent: Tuesday, March 5\nTo: Bo\nSubject: RE: export\n\nDid it work?",
    "*From:* Ann <ann@example.com>\n*Sent:* Tuesday\n*To:* Bo\n*Subject:* export\n\nDid it work?",
    "From: Ann <ann@example.com>\n\nSent: 5 March 2024\n\nTo: Bo\n\nSubject: export\n\nDid it work?",
    "From: Ann Lee\nSent: 5 March 2024 09:12\nTo: Bo <b@example.com>; Cy\n<c@example.com>\nSubject: export\n\nIs it done?",
    "Von: Jörg Weiß\nGesendet: Dienstag, 5. März\nAn: Bo\nBetreff: AW: Export\n\nGeht es?",
    "De\xa0: Zoé Roy\nEnvoyé\xa0: mardi 5 mars\nÀ\xa0: Bo\nObjet\xa0: RE: export\n\nÇa marche ?",
    "De: Iñigo Paz\nEnviado el: martes, 5 de marzo\nPara: Bo\nAsunto: RE: exportar\n\n¿Funciona?",
    "Fra: Mette Holm <m@example.dk>\nSendt: 3. marts 2025 09:30\nTil: Support\nEmne: Printer\n\nDen er gået i stå.",
    "Från: Eva Berg <e@example.se>\nSkickat: den 3 mars 2025 09:30\nTill: Support\nÄmne: Skrivare\n\nDen har stannat.",
    "Od: Jan Nowak <j@example.pl>\nWysłane: 3 marca 2025 09:30\nDo: Pomoc\nTemat: Drukarka\n\nNie działa.",
    "差出人: 田中 <t@example.jp>\n送信日時: 2025年3月3日 9:30\n宛先: サポート\n件名: 印刷\n\n動きません。",
    "发件人：王伟 <w@example.cn>\n发送时间：2025年3月3日 9:30\n收件人：支持\n主题：打印\n\n坏了。",
    "##- Please type your reply above this line -##\n\nYour request has been updated.",
]
SIGNATURES = [
    "-- \nAnn Lee\nExample Ltd | +44 20 7946 0000",
    "--\nAnn Lee\nExample Ltd\nann@example.com",
    "Best regards,\nAnn Lee\nHead of Design\nExample Ltd.\nTel: +44 20 7946 0000\nwww.example.com",
    "Thanks\nAnn Lee | Senior Engineer\nContoso\n12 Mill Road\nLeeds LS1 4AB\nT: 0113 496 0000 | M: 07700 900123",
    "Thanks,\n\nAnn",
    "Mit freundlichen Grüßen\n\nDr. Jörg Weiß\nBeispiel GmbH\nSitz der Gesellschaft: Köln; HRB 1234",
    "Mit freundlichen Grüßen / Best regards\nJörg Weiß",
    "Mit freundlichen Grüßen\n\ni. A. Jörg Weiß\nBeispiel GmbH",
    "Cordialement,\nZoé Roy\nResponsable des achats",
    "Un saludo,\nIñigo de la Paz",
    "Med venlig hilsen\nMette Holm",
    "С уважением,\nИван Петров",
    "Cheers, Ann",
]
SENT_FROM_LINES = [
    "Sent from my iPhone",
    "Sent from my Verizon, Samsung Galaxy smartphone",
    "Sent from Mail for Windows 10",
    "Sent from Mail<https://example.com/?id=1> for Windows",
    "Get Outlook for iOS<https://example.com/o0ukef>",
    "Von meinem iPhone gesendet",
    "Diese Nachricht wurde von meinem Android-Gerät mit K-9 Mail gesendet.",
    "Envoyé de mon iPhone",
    "Enviado desde mi iPhone",
    "iPhoneから送信",
    "发自我的iPhone",
]
BANNERS = [
    "CAUTION: This message came from outside Norvik Ltd. Do not open links or attachments unless you trust the sender.",
    "CAUTION: This email originated from outside of the organization. Do not click links or open\n"
    "attachments unless you recognize the sender and know the content is safe.",
    "[EXTERNAL EMAIL] DO NOT CLICK links or attachments unless you recognize the sender.",
    "*** EXTERNAL EMAIL ***\nThis message was sent from an external source. Be careful with links and attachments.",
    "You don't often get email from ann@example.com. Learn why this is important<https://example.com/why>",
    "[CAUTION: External email]",
    "NOTICE: This message is from an external sender. Treat attachments and links with care.",
    "ACHTUNG: Diese E-Mail stammt von einem externen Absender. Öffnen Sie keine Links oder Anhänge.",
    "ATTENTION : Ce courriel provient de l'extérieur. Ne cliquez pas sur les liens.",
]
VIRUS_FOOTERS = [
    "--\nThis email has been checked for viruses by Avast antivirus software.\nwww.avast.com",
    "This message has been scanned for viruses and\ndangerous content by MailScanner, and is\nbelieved to be clean.",
    "__________\nThis email has been scanned by the Acme Email Security service.\n"
    "For more information please visit http://www.example.com\n__________",
    "No virus found in this message.\nChecked by AVG - www.avg.com",
    "This e-mail has been scanned for viruses and malware.",
    "Virus-free. www.avg.com",
    "Diese E-Mail wurde von Avast Antivirus-Software auf Viren geprüft.",
]
LEGAL_NOTICES = [
    "CONFIDENTIALITY NOTICE: This e-mail is confidential and meant\nonly for the named recipient.",
    "The information contained in this e-mail is confidential. If you are not the intended recipient, delete it.",
    "DISCLAIMER\nThis email and any files transmitted with it are confidential and intended\n"
    "solely for the use of the individual to whom they are addressed. If you have\n"
    "received this email in error please notify the sender.\n\nAcme accepts no liability for any damage.",
    "Diese E-Mail enthält vertrauliche Informationen. Wenn Sie nicht der richtige Adressat sind, informieren Sie bitte "
    "den Absender. Das unerlaubte Kopieren ist nicht gestattet.",
    "IMPORTANT: The contents of this email are confidential. They are intended for the named recipient(s) only.",
    "Ce message est confidentiel et établi à l'intention exclusive de ses destinataires.",
    "Please consider the environment before printing this email.",
]
BOILERPLATE = {
    "quoted reply": QUOTED_REPLIES,
    "signature": SIGNATURES,
    "sent-from line": SENT_FROM_LINES,
    "gateway banner": BANNERS,
    "virus footer": VIRUS_FOOTERS,
    "legal notice": LEGAL_NOTICES,
}
SENTENCES = [
    "Unfortunately, the update deleted all my files.",
    "Also, please change the address before you send the new one.",
    "VPN still fails though",
    "The attachment link is broken.",
    "Order 4711 is affected too",
    "Call the warehouse on +44 20 7946 0001 after lunch",
    "Manager approval is still missing",
    "https://example.com/screenshots/4711.png",
    "Error 1603",
    "Support Portal Down",
    "PS: only on Mondays.",
    "Leider geht der Drucker immer noch nicht.",
    "プリンターがまだ動きません。",
]


@pytest.mark.parametrize(("rule", "boilerplate"), [(rule, text) for rule in BOILERPLATE for text in BOILERPLATE[rule]])
def test_boilerplate_below_message_is_removed_by_its_rule(rule, boilerplate):
    for newline in ("\n", "\r\n"):
        result = clean_text(f"{MESSAGE}\n\n{boilerplate}\n".replace("\n", newline))
        assert (result.text, list(result.changes)) == (MESSAGE, [rule])


@settings(max_examples=200)
@given(*map(st.sampled_from, (BANNERS, SIGNATURES, LEGAL_NOTICES + VIRUS_FOOTERS + SENT_FROM_LINES, QUOTED_REPLIES)))
def test_combined_boilerplate_is_removed(banner, signature, footer, quoted_reply):
    assert clean_text("\n\n".join([banner, MESSAGE, signature, footer, quoted_reply])).text == MESSAGE


@settings(max_examples=600)
@given(
    st.sampled_from([*SIGNATURES, *SENT_FROM_LINES, *BANNERS, *VIRUS_FOOTERS, *LEGAL_NOTICES, "Thanks!", "Thanks,"]),
    st.sampled_from(SENTENCES),
    st.sampled_from(["\n", "\n\n"]),
    st.booleans(),
)
def test_sentence_next_to_boilerplate_is_kept(boilerplate, sentence, separator, is_above):
    parts = [sentence, boilerplate] if is_above else [boilerplate, sentence]
    assert sentence in clean_text(separator.join([MESSAGE, *parts])).text


@pytest.mark.parametrize(
    ("header", "kept"),
    [
        ("From: Ann <ann@example.com>\nTo: help@example.com\nDate: 5 March 2024\nSubject: Export", "Export\n\n"),
        ("Received: from a\n by b\nMessage-ID: <1@example.com>\nFrom: ann@example.com\nSubject: Export", "Export\n\n"),
        ("Ticket ID: 4711\nStatus: open\nPriority: high\nRequester: Ann Lee", ""),
        (f"---------- Forwarded message ---------\n{OUTLOOK_HEADER}", "Export\n\n"),
        (f"{BANNERS[0]}\n\n{OUTLOOK_HEADER}", "Export\n\n"),
        ("On 05/03/2024 09:12, Bo wrote:\n> Did it work?", ""),
    ],
)
def test_header_above_first_message_is_removed_except_for_subject(header, kept):
    assert clean_text(f"{header}\n\n{MESSAGE}").text == kept + MESSAGE


@pytest.mark.parametrize(
    "note",
    [
        *("", "FYI", "Hi Bo,", "See below.", "Can you take this one?", "Over to you", "The customer sent:"),
        *("Siehe unten.", "Thanks", "Regards,\nBo", "Sent from my iPhone", "Bo Ray\nHead of IT", "Priority: high"),
        *("Hi Ann, I have answered each point.", "I got this today.", "I am stuck, any idea?", "Is it a known fault?"),
        *("Not my area, sorry.", "Adding the service desk.", "I have replied to each point.", "My mail bounced."),
        *("I received a strange mail and I clicked the link.", "I think it came to me by mistake."),
    ],
)
@pytest.mark.parametrize("header", [OUTLOOK_HEADER, f"-----Original Message-----\n{OUTLOOK_HEADER}", ATTRIBUTION])
def test_mail_below_cover_note_is_kept(note, header):
    assert clean_text(f"{note}\n\n{header}\n\nThe database is down.").text.endswith("The database is down.")


@pytest.mark.parametrize(
    "forward",
    [
        f"---------- Forwarded message ---------\n{OUTLOOK_HEADER}\n\nIt is down.\n\n{ATTRIBUTION}\n> Disk 2 failed.",
        f"Begin forwarded message:\n\n{OUTLOOK_HEADER}\n\nIt is down.\n\n{OUTLOOK_HEADER}\n\nDisk 2 failed.",
        "> Begin forwarded message:\n>\n> From: Ann <ann@example.com>\n>\n> It is down.\n> Disk 2 failed.",
        f"{OUTLOOK_HEADER.replace('Export', 'FW: Export')}\n\nIt is down. Disk 2 failed.",
    ],
)
def test_forwarded_thread_is_kept_below_any_message(forward):
    text = clean_text(f"{MESSAGE}\n\n{forward}").text
    assert text.startswith(MESSAGE) and "It is down." in text and "Disk 2 failed." in text


@pytest.mark.parametrize("note", ["", "Adding Cy, who knows the system.", "My answers are inline.\n\nRegards,\nBo"])
def test_prefixed_quote_is_kept_if_it_is_the_subject_matter(note):
    assert clean_text(f"{note}\n\n{ATTRIBUTION}\n> Which version? 4.2").text.endswith("> Which version? 4.2")


@pytest.mark.parametrize(
    "quoted",
    [
        "Which version?\n[Bo] Version 4.2",
        "Tell me the version.\n--> Version 4.2",
        "Tell me the version.\nBO: Version 4.2",
        "Which version?\n\nVersion 4.2",
        "Is it the latest? No, Version 4.2",
    ],
)
def test_answer_inside_unprefixed_quote_is_kept(quoted):
    assert clean_text(f"Hi Ann,\n\nSorry for the delay.\n\n{OUTLOOK_HEADER}\n\n{quoted}").text.endswith(quoted)


@pytest.mark.parametrize("reply", ["Hi Ann,\n\nCan you send this again?", "Can you please unblock my card?"])
def test_history_is_removed_below_request_to_its_sender_or_about_own_matter(reply):
    assert clean_text(f"{reply}\n\n{OUTLOOK_HEADER}\n\nThe file is attached.").text == reply


def clean_mail(subject, body, layout):
    cleaner = Cleaner(CleaningSettings(redact=False))
    if layout == "cells":
        return cleaner.clean_and_join([subject, body])
    header = "From: Bo <bo@example.com>\nTo: help@example.com\nDate: 6 March 2024\nSubject: "
    return cleaner.clean_text(f"{header if layout == 'header' else ''}{subject}\n\n{body}").text


@pytest.mark.parametrize("layout", ["cells", "first line", "header"])
@pytest.mark.parametrize(
    ("subject", "note", "is_history_kept"),
    [
        ("RE: Export", "How long does a transfer take?", False),
        ("[EXTERNAL] [#12] AW: Export", "How long does a transfer take?", False),
        ("RE: Export", "Can you take this one?", True),
        ("RE: Export", "See below.", True),
        ("Export", "How long does a transfer take?", True),
        ("VS: Export", "How long does a transfer take?", True),
        ("FW: Export", "I will be away until Friday.", True),
        ("[EXTERNAL] [#12] WG: Export", "I will be away until Friday.", True),
    ],
)
def test_subject_prefix_distinguishes_reply_from_forward(subject, note, is_history_kept, layout):
    text = clean_mail(subject, f"{note}\n\n{OUTLOOK_HEADER}\n\nThe database is down.", layout)
    assert text.startswith(f"{subject}\n\n{note}")
    assert ("The database is down." in text) == is_history_kept


def test_quoted_reply_subject_is_no_evidence_of_reply():
    header = OUTLOOK_HEADER.replace("Export", "RE: Export")
    assert clean_text(f"Who owns the database?\n\n{header}\n\nIt is down.").text.endswith("It is down.")


@pytest.mark.parametrize(
    ("subject", "is_forward"),
    [("FW: Export", True), ("=?utf-8?q?WG=3A_Gr=C3=B6=C3=9Fe?=", True), ("转发: 导出", True), ("RE: Export", False)],
)
def test_mail_file_keeps_forwarded_message_by_its_subject(tmp_path, subject, is_forward):
    path = tmp_path / "message.eml"
    body = f"I will be away until Friday.\n\n{OUTLOOK_HEADER}\n\nThe database is down."
    path.write_text(f"From: bo@example.com\nSubject: {subject}\n\n{body}", "utf-8")
    [row] = read_mail(find_files(str(path)).files[0])
    assert ("The database is down." in clean_text(row.cells[0]).text) == is_forward


def test_reply_below_unprefixed_quote_is_kept():
    result = clean_text(f"Sorry for the delay.\n\n{ATTRIBUTION}\nRestart it.\n\nThat did not help.")
    assert result.text == "Sorry for the delay.\n\nRestart it.\n\nThat did not help."


def test_interleaved_answers_and_their_code_are_kept():
    code = "```\n> npm test\n```\n>>> import app\nTraceback (most recent call last)"
    thread = f"{ATTRIBUTION}\n> Which version?\n\n2.4\n\n> And the log?\n\n{code}\n\n> Bye\n-- \nAnn"
    assert clean_text(thread).text == f"2.4\n\n{code}"


def test_quote_introduced_by_interleaved_answer_is_kept():
    answer = "I ran:\n\n> npm run build\n\nerror TS2304"
    assert clean_text(f"{ATTRIBUTION}\n> What did you do?\n\n{answer}\n\n> Bye").text == answer


@pytest.mark.parametrize("older", ["", "----------\n\nBo, Mar 4, 2024, 9:14 AM PST\n\nIt crashes.\n\n"])
def test_help_desk_notification_keeps_newest_comment(older):
    newest = (
        "##- Please type your reply above this line -##\n\n----------\n\nAnn Lee, Mar 5, 09:14 CET\n\nReinstall it."
    )
    assert clean_text(f"{newest}\n\n{older}----------\nThis email is a service from Acme.").text == "Reinstall it."


def test_unverified_sender_banner_is_removed():
    banner = "WARNING: The sender of this email could not be validated and may not match the person in the From field."
    assert clean_text(f"{banner}\n\n{MESSAGE}").text == MESSAGE


def test_text_in_same_line_as_notice_is_kept():
    assert (
        clean_text(f"The gate stays red. {LEGAL_NOTICES[1]} Gate 3 too.").text == "The gate stays red.\n\nGate 3 too."
    )
    assert clean_text("It fails. Sent from my iPhone").text == "It fails."


@pytest.mark.parametrize(
    "text",
    [
        "Thanks!",
        "It works now.\n\nThanks!",
        "Hello\n\nThanks,\nthat fixed the import. The export still fails.",
        "Hello\n\nThanks\nHere is the log:\nERROR no disk",
        "Thanks, Ann. It works.",
        "Hi Sam,\n\nThanks!\n\nUnfortunately, the update deleted all my files.",
        "Hi Ann,\nThanks.\nFixed.\nVPN still fails though",
        "I rebooted it.\nThanks, Bob - but the printer still does not work",
        "I tried that.\nThanks, however, the printer still does not work at all.",
        "Can you restart these?\nThanks.\nServer01\nServer02",
        "Please install these.\nThanks,\nAdobe Reader\nVisio",
        "Rank the plans.\nBest\nGold Plan\nWorst\nBasic Plan",
        "Affected brands\nSony\nLG\nSamsung\nwww.samsung.com",
        "It was charged twice.\n\nThanks,\nStill Waiting",
        "Wrong size delivered.\nCheers,\nOrder Cancelled",
        "The footer should say\nKind regards\nNorvik Support\nbut it says Cheers",
        "Invoice attached.\nThis message is confidential.\nPlease contact the sender of the parcel.",
        "The scan failed.\nThis email was scanned by the security team and they found a trojan.",
        "Hello,\nIf you are not the intended owner of this queue please delete the ticket.",
        "Countries affected\nUS\nBR\nDE",
        "Monitors that fail:\nDell\nLG\nSamsung\nAcer",
        "Create an account for our new hire.\n\nAnn Lee\nHead of Design\nann@example.com",
        "Change my signature to:\n\nBest regards,\nAnn Lee\nHead of Design",
        f"Can you remove this banner?\n\n{BANNERS[0]}",
        "We get a warning. This email originated from outside of the organization. Is it needed on internal mail?",
        f"Every mail ends with:\n{LEGAL_NOTICES[1]}",
        BANNERS[0],
        "Hi team,\nThis email is confidential, but it went to the wrong recipient and must be recalled.",
        "Hi team,\nThis email is confidential and did not reach the intended recipient.",
        "Hi,\nThis message came from an external partner and the attachment will not open.",
        "Hi,\nThis email was scanned for viruses by the gateway and then blocked.",
        "Hi,\nThis message is shown when I send confidential mail to an external recipient.",
        "The bounce says:\n\nFrom: a@example.com\nTo: b@example.com\nSubject: Test\n\n550 user unknown\n\nWhy?",
        "It never arrived\nFrom: a@example.com\nTo: b@example.com\nDate: 5 March 2024\nThe error is 550 mailbox full.",
        "VPN is down\nFrom: Ann <a@example.com>\nTo: help@example.com\nSubject: VPN\n\nI cannot connect.",
        "The error dialog shows\n--- Original message ---\ndisk quota exceeded",
        "My transfer is missing.\nFrom: savings\nTo: checking\nSent: Monday\nPlease refund the 500 dollars.",
        "From: savings\nTo: checking\nSent: 5 March 2024 09:12\nSubject: rent\n\nIt never arrived.",
        "Booking failed.\n\nFrom: Leeds\nTo: York\nDate: 3 March 2025\nSubject: refund\n\nI was charged twice.",
        "Mon train est annulé.\nDe : Paris\nÀ : Lyon\nObjet : remboursement\nMerci de me rembourser.",
        "The upgrade\nFrom: 1.2\nTo: 1.3\nfails",
        "These headers break it\n\nReceived: from a\nFrom: a@example.com\nTo: b@example.com\nSubject: x\n\nand why?",
        f"It fails.\n```\n{OUTLOOK_HEADER}\n\n```\nWhy?",
        "I get this:\n\n> Error: no disk\n\nWhat now?",
        "My landlord disagrees.\n\nJohn Smith wrote:\n> You owe 500 dollars.",
        "On 4 July 1776, Jefferson wrote:\n\n> We hold these truths",
        "On 2024-03-05 at 09:12 the daemon wrote:\nERROR no disk",
        "Log:\n2024-03-05 09:12:01 worker-3 wrote:\n4096 bytes",
        "Run it\n>>> 1 + 1\n2\n> x <- 3",
        "SELECT 1;\n--\n-- Table of users\n--\nCREATE TABLE users (id int);",
        "a.py:1:import os\n--\nb.py:7:import os",
        "Steps\n-- \nOpen the file and press save.",
        "--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-a\n+b",
        "The mail is\nsent from my phone",
        "Mails are slow.\nSent from Outlook they take an hour",
        "The photo is blurry.\nSent from my iPhone photos arrive rotated",
        "The mail never arrived. Sent from Outlook.",
        "These fail:\nSent from Outlook\nSent from Gmail",
        "Which is\nbest\nPostgres or MySQL?",
        "Customer: my card is blocked\nAgent: since when?\nCustomer: today",
        "java.io.IOException: no disk\n\tat a.B.c(B.java:12)\n\t... 3 more",
        ">seq1 Homo sapiens\nACGTACGTTTGA\n>seq2\nGGGTTTAAACCC",
        "[09:12] <ann> thanks\n[09:13] <bo> cheers",
    ],
)
def test_text_without_evidence_of_boilerplate_is_unchanged(text):
    assert clean_text(text) == (text, [], None)


@pytest.mark.parametrize("postscript", ["P.S. Gate 3 too.", "PS: gate 3 too", "One more thing: gate 3", "Edit: gate 3"])
@pytest.mark.parametrize(
    "history",
    [
        f"{ATTRIBUTION}\n> Try again.",
        f"{OUTLOOK_HEADER}\n\nDid it work?\n\nRegards,\nAnn\n\n{OUTLOOK_HEADER}\n\nTry again.",
    ],
)
def test_postscript_below_history_is_kept(history, postscript):
    assert clean_text(f"{MESSAGE}\n\n{history}\n\n{postscript}").text == f"{MESSAGE}\n\n{postscript}"


@pytest.mark.parametrize("sentence", ["", "The import fails too."])
def test_only_sentence_below_quoted_signature_is_kept(sentence):
    history = f"{OUTLOOK_HEADER}\n\nTry again.\n\nRegards,\nAnn\n\n{LEGAL_NOTICES[1]}"
    assert clean_text(f"{MESSAGE}\n\n{history}\n\n{sentence}").text == f"{MESSAGE}\n\n{sentence}".strip()


@pytest.mark.parametrize("sign_off", ["Thanks,\n", "Cheers, ", "Thank you,\n\n"])
@pytest.mark.parametrize(
    "line", ["SAP Production", "Jenkins", "London", "Sales Dashboard", "Adobe Reader", "Payroll\nFinance Team"]
)
def test_informal_sign_off_without_person_name_is_kept(sign_off, line):
    text = f"{MESSAGE}\n\n{sign_off}{line}"
    assert clean_text(text).text == text


@pytest.mark.parametrize("name", ["Mark", "Priya Nair", "J. Smith", "Dr. Jörg Weiß", "Ann Lee | Head of Design"])
def test_informal_sign_off_with_person_name_is_removed(name):
    assert clean_text(f"{MESSAGE}\n\nThanks,\n{name}").text == MESSAGE


def test_quote_below_doubtful_signature_alone_is_kept():
    assert clean_text(f"Thanks,\nSAP Production\n\n{ATTRIBUTION}\n> It is down.").text.endswith("> It is down.")


@pytest.mark.parametrize(
    "answer",
    [
        "It stopped again.\n\n> ERROR 1045 access denied",
        "It stopped again.\n> Connection refused",
        "Here is the dialog.\n\n> Do you want to overwrite the file?",
        "Nothing special.\n\n> npm run build\n\nThen it hangs.",
    ],
)
def test_output_pasted_into_interleaved_reply_is_kept(answer):
    thread = f"{ATTRIBUTION}\n> What happened?\n\n{answer}\n\nThat is all.\n\n> Which version?\n\n2.4"
    assert clean_text(thread).text == f"{answer}\n\nThat is all.\n\n2.4"


@pytest.mark.parametrize(
    ("opening", "sender", "is_history_kept"),
    [
        ("Hi Cy,", "Ann Lee", True),
        ("Hi team,", "Ann Lee", True),
        ("Hi Ann,", "Ann Lee", False),
        ("Hi Sam,", "Service Desk", False),
        ("Hi team,", "Service Desk", False),
        ("RE: Export\n\nHi Cy,", "Ann Lee", False),
        ("From: bo@example.com\nTo: cy@example.com\nDate: 6 March 2024", "Ann Lee", True),
        ("From: bo@example.com\nTo: Ann@example.com\nDate: 6 March 2024", "Ann Lee", False),
    ],
)
def test_addressee_distinguishes_reply_from_forward(opening, sender, is_history_kept):
    history = f"{OUTLOOK_HEADER.replace('Ann Lee', sender)}\n\nThe database is down.\n\nRegards,\nSam"
    text = clean_text(f"{opening}\n\nI will be away until Friday.\n\n{history}").text
    assert ("The database is down." in text) == is_history_kept


@pytest.mark.parametrize(
    "footer",
    [
        "Norvik Ltd is a company registered in England and Wales. Company number 01234567. VAT No. GB 123 4567 89.",
        "Norvik Ltd. Registered in England No. 01234567. Registered office: 12 Mill Road, Leeds LS1 4AB.",
        "Norvik Ltd | Registered in Scotland | Company No. SC123456",
        "Beispiel GmbH\nSitz der Gesellschaft: Köln\nAmtsgericht Köln, HRB 1234\nGeschäftsführer: Dr. Jörg Weiß",
        "Exemple SAS au capital de 10 000 euros - RCS Paris 123 456 789",
    ],
)
def test_company_footer_is_removed_unless_it_is_the_subject_matter(footer):
    result = clean_text(f"{MESSAGE}\n\n{footer}")
    assert (result.text, list(result.changes)) == (MESSAGE, ["legal notice"])
    assert clean_text(f"{MESSAGE}\n\nThanks,\nAnn\n\n{footer}").text == MESSAGE
    for text in (footer, f"Please add this supplier.\n\n{footer}", f"It should read:\n\n{footer}"):
        assert clean_text(text).text == text
    for sentence in SENTENCES:
        for separator in (" ", "\n", "\n\n"):
            assert sentence in clean_text(f"{MESSAGE}\n\n{footer}{separator}{sentence}").text


def test_history_of_real_mail_clients_is_removed(shared_data):
    messages = sorted((shared_data / "email_talon/standard_replies").glob("*.eml"))
    pages = sorted((shared_data / "email_talon/html_replies").glob("*.html"))
    assert (len(messages), len(pages)) == (12, 9)
    for path in messages:
        message = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)
        assert clean_text(message.get_body(("plain",)).get_content()).text == "Hello", path.name
    for path in pages:
        assert clean_text(path.read_text("utf-8")).text == "Hi. I am fine.", path.name

"""Finds national ids, account numbers, dates of birth, PINs and one-time codes, mostly by their labels."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from stdnum.br import cpf
from stdnum.cn import ric
from stdnum.es import dni, nie
from stdnum.it import codicefiscale
from stdnum.us import ssn

from stillroom.data.cleaning.redaction.spans import (
    NUMBER_END,
    NUMBER_START,
    SPACED_LETTERS,
    RedactionRule,
    Spans,
    extract_digits,
    get_preceding_text,
    has_technical_label,
)
from stillroom.data.cleaning.settings import RedactionType

MAX_LABEL_DISTANCE = 60
"""The maximum number of characters between a label and its value."""

_NUMBER_WORD = r"[ _.-]?(?:numbers?|num|no|nr|id|identifier|#|code)"
_ID_LABELS = (
    r"ssn|ss ?#|social[ _-]?(?:security|insurance)|my social|national[ _-]?(?:insurance|id|identity"
    r"|identification)|nino"
    r"|passport|driv(?:er'?s?|ing) licen[cs]e|(?:id|identity|identification|residence|insurance|health) (?:card|permit)"
    r"|itin|utr|tfn|aadhaa?r|nric|medicare|medicaid|mrn|sort[ _-]?code|bsb|aba|clabe|iban|acct|a/c"
    r"|(?-i:EIN|SIN|TIN|PAN|NHS|DL|NIE|NIR|RUT|RG|RIB|CIN|AHV|AVS|CPR|PPS)|(?:bank|checking|savings|current) account"
    r"|(?:account|acc|routing|transit|tax|taxpayer|vat|member|membership|policy|customer|patient|employee|student"
    rf"|insurance|medical record|personal|identity|identification|loyalty|frequent flyer|nhs|ni"
    rf"|subscriber|payroll|staff|voter|pension|tax file|beneficiary|national|social)(?:'s)?{_NUMBER_WORD}"
    r"|(?:account|tax|taxpayer|customer|policy|patient|member|membership) ref(?:erence)?"
    r"|account (?:with|has|under)(?: the)? number|(?:id|licen[cs]e) (?:number|no)|my id|(?:konto|kunden"
    r"|ausweis|personalausweis|reisepass|pass|steuer|versicherten"
    r"|sozialversicherungs|rentenversicherungs|führerschein|steueridentifikations|personal|person|rekening|fødsels)"
    r"-?(?:nummer|nr)|steuer-?id|personalausweis|reisepass|bankleitzahl|blz|sécurité sociale|sécu|passeport"
    r"|num[eé]ro (?:de |da |di )?(?:compte|cuenta|conta|conto|client[e]?|fiscal)|carte d'identité|permis de conduire"
    r"|dni|nif|curp|c[eé]dula|pasaporte|seguridad social|cuenta bancaria|cpf|cnpj|passaport[eo]|codice fiscale|bsn"
    r"|burgerservicenummer|paspoort|pesel|numer konta|henkilötunnus|rodné číslo|kimlik|hesap n\w*|инн|снилс"
    r"|паспорт[а-я]*|номер сч[её]та|сч[её]т"
)
_UNSPACED_ID_LABELS = (
    "身份证|身分證|身份證|护照|護照|账号|帐号|帳號|账户|社保|证件号|マイナンバー|個人番号|口座|旅券"
    "|パスポート|免許証|保険証"
    "|주민등록번호|주민번호|계좌|여권|رقم الهوية|رقم هويتي|الرقم الوطني|الرقم القومي|رقم الحساب|رقم حسابي|جواز|کد ملی"
    "|תעודת זהות|מספר חשבון|आधार|खाता|เลขบัตรประชาชน|เลขบัญชี"
)
_CODE_LABELS = (
    r"[mt]?pins?|pin[ _-]?(?:code|nummer|kod)|puk|cvv2?|cvc2?|cv2|ccv|csc|otp|totp|passcode|(?-i:TAN|CID|NIP)|2fa|mfa"
    r"|(?:security|verification|verify|confirmation|authentication|authenticator|auth|access|login|sign-?in|sms|reset"
    r"|recovery|backup|unlock|activation|door|gate|alarm|secret|digit|one[ -]time|two[ -]factor)[ _-]?codes?"
    r"|digits on the back|geheimzahl|prüf(?:nummer|ziffer)|(?:sicherheits|bestätigungs|zugangs|verificatie)code"
    r"|cryptogramme|code (?:secret|confidentiel|de (?:sécurité|vérification))|c[oó]digo de (?:segur|verific|acces)\w+"
    r"|codice di (?:sicurezza|verifica)|пин|код (?:подтверждения|безопасности|из смс)"
)
_UNSPACED_CODE_LABELS = (
    "验证码|驗證碼|安全码|暗証番号|認証コード|確認コード|セキュリティコード|인증 ?번호|보안 ?코드|핀 ?번호"
    "|الرقم السري|رمز التحقق"
    "|رمز الأمان|קוד סודי|קוד אימות|पिन|ओटीपी"
)
_BIRTH_DATE_LABELS = (
    r"date[ _]of[ _]birth|d\.?o\.?b|birth[ _]?date|(?:my|his|her) birthday|i was born|geburtsdatum|geboren am"
    r"|date de naissance|fecha de nacimiento|data di nascita|data de nascimento|geboortedatum|дата рождения"
)
_UNSPACED_BIRTH_DATE_LABELS = "出生日期|生年月日|생년월일|تاريخ الميلاد"

# Groups that contain a digit, with optional uppercase letter groups at both ends: "AB 12 34 56 C", "123.456.789-09".
_ID_GROUP = r"[A-Za-z]{0,6}[0-9][A-Za-z0-9]{0,33}+"
_ID_VALUE = (
    rf"(?:(?!ID|NO|NR)[A-Z]{{1,3}}[ -])?{_ID_GROUP}(?:(?:[ ./-]| - ){_ID_GROUP}){{0,8}}"
    rf"(?:(?:-[A-Z]| [A-D])(?![{SPACED_LETTERS}0-9_]))?"
)
_CODE_VALUE = (
    r"[0-9]{3,4}(?:[ -][0-9]{3,4}){1,3}|[0-9]{3,10}|[0-9](?:[ -][0-9]){2,7}"
    r"|(?=[A-Z-]{0,9}[0-9])[A-Z0-9]{4,10}(?:-[A-Z0-9]{4,6}){0,4}"
)
_MONTH_NAME = rf"[{SPACED_LETTERS}]{{3,10}}\.?"
_DATE_VALUE = (
    r"[0-9]{1,4}[ ./年년-]{1,2}[0-9]{1,2}[ ./月월-]{1,2}[0-9]{1,4}[日일]?|[0-9]{8}"
    rf"|[0-9]{{1,2}}(?:st|nd|rd|th|\.)?[ -](?:of |de )?{_MONTH_NAME},?[ -](?:de )?[0-9]{{2,4}}"
    rf"|{_MONTH_NAME} [0-9]{{1,2}}(?:st|nd|rd|th)?,? [0-9]{{4}}"
)
_NOT_AFTER_HYPHEN = r"(?:(?<![A-Za-z0-9]-)|(?<=(?i:pin|cv[vc]|otp|ssn)-))"
"""A value is not the end of a hyphenated identifier, unless that starts with the label, as in "cvv-442"."""
_HARDWARE_PREFIX = re.compile(r"\b(?:gpio|header|connector|digital|analog|input|output|i/o) \Z", re.I)
_SENTENCE_END = re.compile(
    r"(?<!\bno)(?<!\bnr)(?<!\bnum)(?<=\w)[.!?] (?!(?:it|that)(?: is|'s)\b|here it is)|。|\w \w+ \S+ ?\n", re.I
)
_OTHER_LABEL = re.compile(
    r"\b(?:error|code|since|in|port|line|version|windows|least|about|under|over|than|phone|call|tel|form|status|limit"
    r"|expir\w+|until|dated?|gpio pin|withdr[ae]wn?|charged|paid|deposit(?:ed)?|transferred|t(?:ook|ake) out)[ :]+\Z",
    re.I,
)
_QUANTITY = re.compile(
    r" ?(?:[%€$£]|(?:times|days|hours|seconds|minutes|ms|bytes|[kmg]b|users|rows|pounds|euros|dollars|usd|eur|gbp)\b)"
    r"|[,:][0-9]{2}",
    re.I,
)
_DATE_OR_VERSION = re.compile(
    r"(?:19|20)\d\d([./-])\d\d?\1\d\d?|\d\d?([./-])\d\d?\2(?:19|20)\d\d|v?\d{1,3}(?:\.\d{1,2})+|0x\w+|(?:19|20)\d\d"
)
_BACK_REFERENCE = re.compile(
    r"[\"']?(?: ?\((?:(?:my|his|her|our) )?"
    r"|(?:,? which|, that)?(?: (?:is|was|as|for|ist|est|es|should be)| -|,(?= (?:my|his|her|our) ))"
    r" (?:(?:the )?number (?:on|of) )?(?:[^\W\d]+(?:'s)? ){1,3})\Z",
    re.I,
)


@dataclass(frozen=True)
class LabelledValueFinder:
    """Finds the first match of `value` in the same sentence after each `label`, or in "VALUE is my LABEL"."""

    label: re.Pattern[str]
    value: re.Pattern[str]
    is_plausible: Callable[[str, str], bool]
    """Takes a value and the text between it and its label."""

    def find_spans(self, text: str, start: int, end: int) -> Spans:
        """Yield the values whose labels are in `text[start:end]`."""
        for label in self.label.finditer(text, start, end):
            if label[0].lower() in ("pin", "pins") and _HARDWARE_PREFIX.search(get_preceding_text(text, label.start())):
                continue
            for match in self.value.finditer(text, label.end(), label.end() + 2 * MAX_LABEL_DISTANCE):
                gap = text[label.end() : match.start()]
                if len(gap) > MAX_LABEL_DISTANCE or _SENTENCE_END.search(gap):
                    break
                is_other = _OTHER_LABEL.search(gap) or has_technical_label(gap, len(gap))
                is_adjacent = not re.search(r"\w{2} +\w", gap)
                if (is_adjacent or not is_other) and self._is_value(match, gap):
                    yield match.span()
                    if not text.startswith((" to ", " and ", " or ", ", "), match.end()):  # "from 1234 to 5678"
                        break
            yield from self._find_preceding_value(text, label.start())

    def _find_preceding_value(self, text: str, label_start: int) -> Spans:
        window_start = max(0, label_start - MAX_LABEL_DISTANCE)
        if link := _BACK_REFERENCE.search(text, window_start, label_start):
            for match in self.value.finditer(text, window_start, link.start()):
                if match.end() == link.start() and self._is_value(match, ""):
                    yield match.span()

    def _is_value(self, match: re.Match[str], gap: str) -> bool:
        return not _QUANTITY.match(match.string, match.end()) and self.is_plausible(match[0], gap)


def _is_plausible_id(value: str, gap: str) -> bool:
    min_digit_count = 4 if len(gap) < 12 else 6
    return len(extract_digits(value)) >= min_digit_count and not _DATE_OR_VERSION.fullmatch(value)


def _is_plausible_code(value: str, gap: str) -> bool:
    if re.fullmatch(r"(?:19|20)\d\d", value):  # a year, unless it is assigned to the label
        return len(gap) < 3 or bool(re.search(r"(?:\b(?:is|was|to|be)|[:=])[ \"']*\Z", gap))
    return value[0].isdigit() or len(gap) < 6


def _build_rule(
    value_type: RedactionType, labels: str, unspaced_labels: str, value: str, is_plausible: Callable[[str, str], bool]
) -> RedactionRule:
    letter = f"[{SPACED_LETTERS}]"
    finder = LabelledValueFinder(
        re.compile(rf"(?<!{letter})(?:{labels})(?!{letter})|{unspaced_labels}", re.I),
        re.compile(
            rf"(?<![A-Za-z0-9_$€£])(?<![0-9][.,:])(?<![A-Za-z0-9]/){_NOT_AFTER_HYPHEN}(?:{value})"
            r"(?![A-Za-z0-9_]|[./-][0-9])"
        ),
        is_plausible,
    )
    boundary = "[^A-Za-z]"
    return RedactionRule(
        value_type, rf"(?i)(?:^|{boundary})(?:{labels})(?:$|{boundary})|{unspaced_labels}", finder.find_spans
    )


_ACCOUNT_PREFIX = r"""(?i:\b(?:account|konto|compte|cuenta|conta)[ :#=,("']{1,4}(?:(?:is|was|ist|est|es):? )?)"""
_ACCOUNT_NUMBER = re.compile(
    rf"{_ACCOUNT_PREFIX}(?=(?:[A-Z]{{1,3}}[ -]?)?[0-9](?:[ -]?[0-9]){{5}})({_ID_VALUE}){NUMBER_END}"
)


def find_account_numbers(text: str, start: int, end: int) -> Spans:
    """Yield the numbers that directly follow the word "account" in `text[start:end]`."""
    for match in _ACCOUNT_NUMBER.finditer(text, start, end):
        if not (_DATE_OR_VERSION.fullmatch(match[1]) or _QUANTITY.match(text, match.end())):
            yield match.span(1)


_UNQUALIFIED_CODE = re.compile(
    r"\b(?:(?P<possessive>your)|the|this|that|an?|enter(?:ed)?|typed?|use|with|got) code\b(?P<gap>[^0-9\n.!?]{1,30})"
    rf"(?P<value>[0-9]{{4,8}}|[0-9]{{3}}[ -][0-9]{{3}}){NUMBER_END}",
    re.I,
)
_ONE_TIME_CODE_CONTEXT = re.compile(
    r"\b(?:sms|texted|by text|you (?:sent|e-?mailed)|to (?:sign|log) ?-?(?:in|on)|to verify|(?:not|never|n't) share"
    r"|expires|authenticator)\b",
    re.I,
)


def find_unqualified_codes(text: str, start: int, end: int) -> Spans:
    """Yield the numbers called just "code" in `text[start:end]`, if their context describes a one-time code."""
    for match in _UNQUALIFIED_CODE.finditer(text, start, end):
        context = text[max(start, match.start() - MAX_LABEL_DISTANCE) : min(end, match.end() + MAX_LABEL_DISTANCE)]
        is_announced = match["possessive"] and match["gap"].strip() in ("is", ":", "is:")
        is_described = _ONE_TIME_CODE_CONTEXT.search(context) and not re.search(r"(?i)error|exit|status", context)
        if (is_announced or is_described) and not _QUANTITY.match(text, match.end()):
            yield match.span("value")


_ID_VALIDATORS: dict[str, Callable[[str], bool]] = {
    r"[0-9]{3}-[0-9]{2}-[0-9]{4}": ssn.is_valid,
    r"[0-9]{3}\.[0-9]{3}\.[0-9]{3}-[0-9]{2}": cpf.is_valid,
    r"[1-8][0-9]{5}(?:19|20)[0-9]{9}[0-9X]": ric.is_valid,
    r"[0-9]{8}[A-Z]": dni.is_valid,
    r"[XYZ][0-9]{7}[A-Z]": nie.is_valid,
    r"[A-Z]{6}[0-9]{2}[A-Z][0-9]{2}[A-Z][0-9]{3}[A-Z]": codicefiscale.is_valid,
}
_FORMATTED_ID = re.compile(NUMBER_START + f"(?:{'|'.join(f'({pattern})' for pattern in _ID_VALIDATORS)})" + NUMBER_END)


def find_formatted_ids(text: str, start: int, end: int) -> Spans:
    """Yield the unlabelled national ids in `text[start:end]` that have a distinctive format and pass validation."""
    for match in _FORMATTED_ID.finditer(text, start, end):
        for value, is_valid in zip(match.groups(), _ID_VALIDATORS.values(), strict=True):
            if value and is_valid(value) and not has_technical_label(text, match.start()):
                yield match.span()


RULES = [
    _build_rule("SECRET", _CODE_LABELS, _UNSPACED_CODE_LABELS, _CODE_VALUE, _is_plausible_code),
    RedactionRule("SECRET", r"(?i) code[^0-9\n]+[0-9]{3}", find_unqualified_codes),
    _build_rule("ID", _ID_LABELS, _UNSPACED_ID_LABELS, _ID_VALUE, _is_plausible_id),
    _build_rule("ID", _BIRTH_DATE_LABELS, _UNSPACED_BIRTH_DATE_LABELS, _DATE_VALUE, lambda value, gap: len(gap) < 20),
    RedactionRule("ID", _ACCOUNT_PREFIX + "(?:[A-Z]{1,3}[ -]?)?[0-9]", find_account_numbers),
    RedactionRule("ID", rf"\b(?:{'|'.join(_ID_VALIDATORS)})\b", find_formatted_ids),
]

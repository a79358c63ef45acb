"""Finds passwords and passphrases in assignments, in sentences and on command lines."""

import re

from stillroom.data.cleaning.redaction.keys import is_random_string
from stillroom.data.cleaning.redaction.spans import MASK_CHARACTER, RedactionRule, Spans, get_preceding_text
from stillroom.data.cleaning.redaction.word_lists import FUNCTION_WORDS, PASSWORD_STATUS_WORDS

MAX_KEYWORD_DISTANCE = 70
"""The maximum number of characters between a keyword and a password in the same sentence."""

_KEYWORDS = (
    r"pass(?:word|wd|[ _-]?phrase|wort|code|ord)|pwd|kennwort|mot de passe|contraseña|palavra-passe|wachtwoord|hasło"
    r"|lösenord|adgangskode|salasana|şifre(?:m|si)?|jelszó|парол[ьяе]м?|κωδικός|mật khẩu|kata sandi|密码"
    r"|密碼|口令|パスワード"
    r"|비밀번호|암호|كلمة (?:ال)?(?:مرور|سر)ي?|رمز عبور|סיסמה|पासवर्ड|รหัสผ่าน|(?:wi-?fi|wpa2?|wep|network"
    r"|pre-?shared) key"
)
_WORD_KEYWORDS = r"senha|clave|heslo|parola|mdp|psk|credentials|creds|p/w|(?:security|secret) answer|memorable word"
_WEAK_KEYWORDS = r"pw|pass"
_KEYWORD = re.compile(
    rf"(?:{_KEYWORDS})|\b(?:{_WORD_KEYWORDS})\b|(?P<weak>(?:\b(?:pw|(?-i:[Pp]ass))|_(?:{_WEAK_KEYWORDS}))\b)", re.I
)
_LOGIN_PHRASE = r"\b(?:log(?:ged|ging)?|sign(?:ed|ing)?) ?-?(?:in|on)\b"

_ASSIGNMENT = re.compile(
    r"""(?:\\?["']\]?|\*\*?)?(?:(?P<markup>:?(?:\s?</\w+>){1,3}\s*<(?:value|td|dd|string)>"""
    r"""|" +value=|>(?=[^<\s][^<]*</))"""
    r"""|(?: ?\([\w ]{1,20}\))?[ \t]{0,20}(?P<operator>=>|:=|:(?!:)|=(?!=)|\||\t|\n)(?:\*\*? )?\s{0,20}"""
    r"""|(?P<verb> (?:is|was|(?:will|should) be|ist|lautet|est|es|é|è|to|-|—)"""
    r"""(?: now| still| just| jetzt| maintenant| ahora)?:? """
    r"""| ?[是为は는은] ?:? ?))""",
    re.I,
)
_QUOTED_VALUE = re.compile(r"""(\\?["'`])(?P<value>(?:(?!\1)[^\n]){3,200}?)\1(?![A-Za-z0-9])""")
_BARE_VALUE = re.compile(r"[^\s\u0e00-\u0eff\u3000-\ud7ff]{3,2000}+")
_LOG_TIMESTAMP = re.compile(r"[\[(]?(?:[0-9]{4}-[0-9]{2}-[0-9]{2}T?)?(?:[0-9]{1,2}:[0-9]{2}[0-9:.,]*Z?)?[\])]?\Z")
_NEXT_PARAMETER = re.compile(r"[&;,](?:amp;)?[A-Za-z][\w. -]{2,40}=|&\w{1,2}=")
_VALUE_END = re.compile(r"""</|\\?["'`][,;)\]}>/.]*$|[.,;:\]}>]{1,8}$""")
_CODE = re.compile(
    r"""^<.*>?$(?<![0-9].)(?<![0-9]) | ^\{\{?\w*\}?$ | ^\[\w*\]?$(?<![0-9].)(?<!\d...) | ^~/ | ^\$[{(] | ^\$[A-Z_a-z]+$
      | ^%\(\w+\)s | ^%\w+%?$ | :// | :: | ^[*xX.#•?_-]+$  # a template, or a masked value
      | ^[A-Z]+(?:_[A-Z0-9]+)+$ | ^(?:[A-Za-z_]\w*\.)+(?:[A-Za-z_]+|[A-Z]+_[A-Z_]+\d)\)*$
      | ^(?:\.?/[\w.-]+){2,}/?$(?<!.{40})  # a variable or a path
      | ^[(*]*[A-Za-z_][\w.]*(?:\[|\((?:$|[\w.=(\["']*(?:\)[\w.()\[]*)?$))  # a call or a subscript""",
    re.X,
)
_TECHNICAL_TERM = re.compile(
    r"(?:sha|md|aes|rsa|des|utf|base|wpa|win(?:dows)?|ubuntu|office|[mo]|v|x|ipv|oauth|pbkdf|argon|log4|krb|pkcs|tlsv?"
    r"|python|ext|fido|grub|i|amd|s3|ec|hadoop|eth|wlan|sd[a-z]|hd[a-z]|tty|mp)-?[0-9._]+[a-z]{0,4}"
    r"|[0-9][0-9.,:/x+-]*-?(?:[a-z]{1,3}|[a-z]*(?:bit|char|digit|factor|day|time|hour|minute|password)[a-z]*)?"
    r"|(?-i:[A-Z]{2,10}-?)[0-9]{3,}|0x[0-9a-f]+|.*@.*\.[a-z]{2,}|.*\.[a-z]{2,4}(?::[0-9]+)?|[#-].*|\w+=.*",
    re.I,
)
_PASSPHRASE = re.compile(r"[^\W\d_]{2,20}(?: [^\W_]{1,20}){2,11}(?= ?(?:[\n.,;!)]|\Z))")
_CLAUSE_END = re.compile(r" *(?:[\n.,;!)|]|\Z|(?:and|but|if|so|please|user\w*:)\b)|[ \t]{2}|\t")
_INFLECTED_WORD = re.compile(r"(?:ed|ing|ly|[ai]ble|ive|ous|less|ent|ant|al|ful|lich|ig|ée?|[ai]d[ao]|ect[aeo])$")
_BACK_REFERENCE = re.compile(r" \(| (?:[\w']+ ){0,3}(?:is|was|as|for|ist|als|est|es) (?:[\w']+ ){1,3}", re.I)
_INTRODUCING_GAP = re.compile(r"(?:\b(?:is|was|to|it's|ist|lautet|est|es)|[:=])\s+\Z|^ \Z")
_ROLE_GAP = re.compile(r"^ (?:as|is|was) (?:the|my|our|his|her|your) (?:new |old )?\Z")
_PLATFORM_GAP = re.compile(r"\b(?:on|in|under|for|since) \Z")
_KEY_COMBINATION = re.compile(r"(?:ctrl|alt|shift|cmd|super|fn)[+-]", re.I)
_STANDALONE_WORD = re.compile(r"(?<![^\s\u3000-\ud7ff])[^\s\u3000-\ud7ff]{6,64}+")


def find_passwords(text: str, start: int, end: int) -> Spans:
    """Yield the passwords whose keywords are in `text[start:end]`. Variables, calls and status words are kept."""
    covered_end = 0
    for keyword in _KEYWORD.finditer(text, start, end):
        if keyword.start() < covered_end:
            continue
        assignment = _ASSIGNMENT.match(text, keyword.end())
        if assignment and (span := _find_assigned_value(keyword, assignment)):
            covered_end = span[1]
            yield span
        elif _is_word(keyword):
            yield from _find_nearby_passwords(text, keyword.start(), keyword.end())


def _is_word(keyword: re.Match[str]) -> bool:
    """Return whether `keyword` is used as a noun in a sentence, and not as part of an identifier."""
    text = keyword.string
    is_identifier = re.fullmatch(r"[A-Za-z_./]", get_preceding_text(text, keyword.start(), 1)) or re.match(
        r"[A-Z_(]|[a-z]{2}|\.\w", text[keyword.end() : keyword.end() + 2]
    )
    return keyword[0].lower() != "pass" and not (is_identifier and keyword[0].isascii())


def _find_assigned_value(keyword: re.Match[str], assignment: re.Match[str]) -> tuple[int, int] | None:
    text, start = keyword.string, assignment.end()
    if quoted := _QUOTED_VALUE.match(text, start):
        value = quoted["value"]
        is_placeholder = _CODE.search(value) or re.search(
            rf"(?i)pass(?:word|wd)(?!\w*\d)|^[\s,+)]|{MASK_CHARACTER}", value
        )
        is_message = " " in value and not re.search(r"\d", value) and FUNCTION_WORDS.intersection(value.lower().split())
        is_key = is_message and "phrase" not in keyword[0].lower()
        if is_placeholder or is_key or value.lower() in PASSWORD_STATUS_WORDS:
            return quoted.span("value") if _is_strong_password(value) else None
        return quoted.span("value") if not keyword["weak"] or _has_digit_or_symbol(value) else None
    if not keyword["weak"] and _is_passphrase(keyword, passphrase := _PASSPHRASE.match(text, start)) and passphrase:
        return passphrase.span()
    match = _BARE_VALUE.match(text, start)
    if match is None or MASK_CHARACTER in match[0] or _LOG_TIMESTAMP.match(match[0]):
        return None
    value = match[0]
    if assignment["operator"] == "=":
        value = _NEXT_PARAMETER.split(value, maxsplit=1)[0]
    value = _VALUE_END.split(value, maxsplit=1)[0]
    if "(" not in value and "(" in get_preceding_text(text, keyword.start(), 80):
        value = value.rstrip(")")
    end = start + len(value)
    return (start, end) if _is_assigned_password(value, keyword, assignment, end) else None


def _is_passphrase(keyword: re.Match[str], match: re.Match[str] | None) -> bool:
    if match is None:
        return False
    words = match[0].lower().split()
    if "phrase" in keyword[0].lower():
        return (
            words[0] not in FUNCTION_WORDS
            and (len(words) > 3 or words[0] not in PASSWORD_STATUS_WORDS)
            and not (words[0] in PASSWORD_STATUS_WORDS and FUNCTION_WORDS.intersection(words))
        )
    is_sentence = FUNCTION_WORDS.intersection(words) or PASSWORD_STATUS_WORDS.intersection(words[1:])
    return len(words) >= 4 and match[0].isascii() and match[0].islower() and not is_sentence


def _is_assigned_password(value: str, keyword: re.Match[str], assignment: re.Match[str], value_end: int) -> bool:
    if len(value) < 4:
        return False
    if _is_strong_password(value):
        return True
    if _CODE.search(value):
        return False
    is_explicit = assignment["markup"] or assignment["operator"] not in (None, "\n")
    if keyword["weak"] and keyword[0][0] != "_" and keyword[0].lower() == "pass":
        return bool(re.search("[0-9]", value) and re.search("[A-Za-z]{4}", value))
    if _has_digit_or_symbol(value):
        is_date = re.fullmatch(r"\d+([./:-])\d+\1\d+", value)
        return not is_date and bool(is_explicit or value.isdigit() or not _TECHNICAL_TERM.fullmatch(value))
    return _is_plain_password(value.rstrip("!?"), keyword, assignment, value_end)


def _is_plain_password(word: str, keyword: re.Match[str], assignment: re.Match[str], value_end: int) -> bool:
    """Return whether a `word` without digits is the password, and not a status or a variable name."""
    text, lowercase = keyword.string, word.lower()
    if not re.fullmatch(r"[^\W\d_]+(?:-[^\W\d_]+){2,}|[^\W\d_]+", word) or re.search("pass|pwd", lowercase):
        return False
    if lowercase in PASSWORD_STATUS_WORDS or lowercase in FUNCTION_WORDS:
        return False
    if assignment["markup"] or assignment[0] == "=":
        return True
    if not _CLAUSE_END.match(text, value_end):
        return False
    before = get_preceding_text(text, keyword.start(), 40)
    if assignment["operator"] == "\n":
        return not before.rpartition("\n")[2].strip() and not _INFLECTED_WORD.search(lowercase)
    if assignment["operator"]:
        return (
            not re.search(r"(?:[a-z]\.|\(|, |(?:String|var|let|const) )\w*\Z", before) or assignment["operator"] == ":"
        )
    if assignment["verb"].strip() == "to":
        return bool(re.search(r"(?i)\b(?:changed|set|reset|updated) (?:\w+ ){1,2}\Z", before)) and len(word) > 5
    return word.isascii() and not _INFLECTED_WORD.search(lowercase) and assignment["verb"].strip() not in "-—"


def _has_digit_or_symbol(value: str) -> bool:
    return bool(re.search(r"[0-9]|[!@#$%^&*+_]\w|\w[@#$%^&*]", value))


def _is_strong_password(value: str) -> bool:
    """Return whether `value` mixes character classes in a way that identifiers and words do not."""
    has_all_classes = all(re.search(pattern, value) for pattern in ("[0-9]", "[a-z]", "[A-Z]"))
    return has_all_classes and not re.search(
        r"[a-z]{3}(?:\.[A-Za-z]{3}|\(\)|[(\[][a-z\"']{3})|::|://|\s|[A-Z_]{8}", value
    )


def _find_nearby_passwords(text: str, keyword_start: int, keyword_end: int) -> Spans:
    """Yield the words that look like passwords, on the keyword's line and within `MAX_KEYWORD_DISTANCE` of it."""
    window_start = max(0, keyword_start - MAX_KEYWORD_DISTANCE)
    for match in _STANDALONE_WORD.finditer(text, window_start, keyword_end + 2 * MAX_KEYWORD_DISTANCE):
        is_after = match.start() >= keyword_end
        gap = text[keyword_end : match.start()] if is_after else text[match.end() : keyword_start]
        overlaps_keyword = not is_after and match.end() > keyword_start
        if overlaps_keyword or len(gap) > MAX_KEYWORD_DISTANCE or "\n" in gap.rstrip().removesuffix(":"):
            continue
        if not is_after and not _BACK_REFERENCE.fullmatch(gap):
            continue
        value = match[0].lstrip("\"'`(<")
        start = match.end() - len(value)
        value = re.sub(r"""[.,;:?]*["'`)>]*[.,;:?]*$""", "", value)
        if len(value) < 6 or MASK_CHARACTER in value or _KEY_COMBINATION.match(value) or _LOG_TIMESTAMP.match(value):
            continue
        is_introduced = bool((_INTRODUCING_GAP if is_after else _ROLE_GAP).search(gap))
        may_be_password = _is_strong_password(value) and "." not in value and not _PLATFORM_GAP.search(gap)
        if _TECHNICAL_TERM.fullmatch(value.rstrip("!")) and not may_be_password:
            continue
        # An unclosed parenthesis is a part of the password.
        if re.fullmatch(r"\([^()]*[^().,]", match[0]) and _is_strong_password(value):
            yield match.span()
        elif _looks_like_password(value) or (is_introduced and re.fullmatch(r"[A-Za-z]{3,}\W?[0-9]+[!?]?", value)):
            yield start, start + len(value)


def _looks_like_password(value: str) -> bool:
    if not (value.isascii() and re.search("[A-Za-z]", value)) or re.search(r"/.*/|\\|[a-z]{3}[.(\[=:][a-z]{2}", value):
        return False
    if re.search(r"[0-9]", value) and (
        re.search(r"[!@#$%^&*]", value) or (re.search(r"[+()]", value) and _is_strong_password(value))
    ):
        return True
    if re.fullmatch(r"(?:[A-Z][a-z]{2,}[_-]?){1,3}[0-9]{2,4}", value):  # "Summer2024"
        return True
    return len(value) <= 32 and is_random_string(value) and not re.fullmatch(r"[0-9a-f-]+", value)


def find_login_passwords(text: str, start: int, end: int) -> Spans:
    """Yield the passwords in sentences such as "I log in with ..." in `text[start:end]`."""
    for match in re.compile(_LOGIN_PHRASE, re.I).finditer(text, start, end):
        for span in _find_nearby_passwords(text, *match.span()):
            value = text[span[0] : span[1]]
            if span[0] > match.start() and _is_strong_password(value) and not value.isalnum():
                yield span


_OPTION_PREFIXES = {
    r"mysql\w*|mariadb\w*|7za?": r"-p",
    r"sshpass|(?:docker|podman|az|helm registry|oc) login|mongo\w*": r"-p ?",
    r"sqlcmd|bcp|ipmitool|zip|unzip|mosquitto_\w+": r"-P ?",
    r"redis-cli": r"-a ",
    r"ldap\w+": r"-w ",
    r"smbclient|rpcclient": r"-U [^\s%]+%",
    r"openssl": r"pass:",
    r"net use": r"/(?i:user):\S+ (?!/|\*)",
}
_OTHER_PREFIXES = (
    r"(?i:--?(?:password|passwd|passphrase|pass|pw|storepass|keypass) |identified by |convertto-securestring )"
)
_COMMAND_PASSWORD = re.compile(
    "(?:"
    + "".join(rf"\b(?:{commands})\b[^\n|;]{{0,200}}? {option}|" for commands, option in _OPTION_PREFIXES.items())
    + rf"\b(?:curl|wget)\b[^\n]{{0,200}}? (?:-u|--user) ?(?=\S+:)|(?<![\w-]){_OTHER_PREFIXES})"
    r"""(?:'([^'\n]{3,200})'|"([^"\n]{3,200})"|([^\s'"`-][^\s`]{2,200}(?<![.,;"'])))"""
)


def find_command_passwords(text: str, start: int, end: int) -> Spans:
    """Yield the passwords in the shell commands and SQL statements of `text[start:end]`."""
    for match in _COMMAND_PASSWORD.finditer(text, start, end):
        group = match.lastindex or 0
        value = match[group]
        is_prose = group == 3 and (match[0].lower().startswith("identified") or value.lower() in FUNCTION_WORDS)
        is_variable = re.search(rf"(?:^|:)\$[{{(A-Za-z_]+[}})]?$|^[<\[]|{MASK_CHARACTER}", value)
        is_name = value.lower() in PASSWORD_STATUS_WORDS or re.fullmatch(r"(?i)(?:pass\w*|pwd)(?<![0-9])", value)
        if not (is_prose or is_variable or is_name):
            yield match.span(group)


_TABLE_CELL = re.compile(r"(?<=\|) *+(?P<value>[^|\n]*?) *(?=\|)")
_TABLE = re.compile(r"^(?P<header>\|[^\n]{1,500}\|) ?\n\|[ :|-]++(?P<rows>(?:\n\|[^\n]{1,500}+)++)", re.M)


def find_table_passwords(text: str, start: int, end: int) -> Spans:
    """Yield the cells in the password column of each Markdown table in `text[start:end]`."""
    for table in _TABLE.finditer(text, start, end):
        names = [cell["value"].strip("*` ") for cell in _TABLE_CELL.finditer(table["header"])]
        column_indices = {index for index, name in enumerate(names) if re.fullmatch(_KEYWORDS, name, re.I)}
        if not column_indices:
            continue
        for row in re.compile(r"[^\n]+").finditer(text, *table.span("rows")):
            for index, cell in enumerate(_TABLE_CELL.finditer(text, *row.span())):
                value = cell["value"]
                is_status = value.lower() in PASSWORD_STATUS_WORDS or _CODE.search(value) or MASK_CHARACTER in value
                if index in column_indices and len(value) >= 4 and " " not in value and not is_status:
                    yield cell.span("value")


RULES = [
    RedactionRule("SECRET", r"\| ?\n\| ?:?-", find_table_passwords, is_per_line=False),
    RedactionRule(
        "SECRET", rf"(?i){_KEYWORDS}|\b(?:{_WORD_KEYWORDS})\b|(?:\b|_)(?:{_WEAK_KEYWORDS})\b", find_passwords
    ),
    RedactionRule("SECRET", rf"(?i){_LOGIN_PHRASE}", find_login_passwords),
    RedactionRule(
        "SECRET",
        rf"\b(?:{'|'.join(_OPTION_PREFIXES)}|curl|wget) |{_OTHER_PREFIXES}",
        find_command_passwords,
    ),
]

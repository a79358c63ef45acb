"""Finds machine-generated secrets: API keys, tokens, cookies, reset links, URL credentials and private keys."""

import re

from stillroom.data.cleaning.redaction.spans import RedactionRule, Spans, get_preceding_text

# A password may contain "@" or "/", but ":8080/" is a port and a path.
_URL_CREDENTIALS = re.compile(
    r"://(?:([^\s:/?#\[\0]{0,128}+:(?![0-9]{1,5}[/?,]|//)@?[^\s@\"<>]{1,256}+(?:@[^\s@/\"<>,]{0,64}+(?=@)){0,4})"
    r"|((?=[A-Za-z_]{0,64}[0-9])[A-Za-z0-9_]{20,256}+))@(?=[\w\[\0])"
)


def find_url_credentials(text: str, start: int, end: int) -> Spans:
    """Yield the `user:password` or token before the host of each URL in `text[start:end]`."""
    return (match.span(match.lastindex or 0) for match in _URL_CREDENTIALS.finditer(text, start, end))


_KEY_BODIES_BY_PREFIX = {
    r"(?:AKIA|ASIA|AGPA|AIDA|AROA|ABIA|ACCA)": r"(?![ACGTUN]{16})[A-Z0-9]{16}",  # AWS, but not DNA
    r"gh[pousr]_|github_pat_": r"\w{20,}",
    r"gl(?:pat|rt|dt|ptt)-": r"[\w-]{20,}",  # GitLab
    r"xox[abeprs]-|xapp-": r"[\w-]{10,}",  # Slack
    r"hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/": r"[\w/-]{20,}",
    r"[srp]k_(?:live|test)_|whsec_": r"\w{10,}",  # Stripe
    r"sk-": r"[\w-]{20,}",  # OpenAI, Anthropic
    r"AIza|GOCSPX-|ya29\.": r"[\w-]{20,}(?:\.[\w-]{10,})*",  # Google
    r"hf_|npm_|gsk_|r8_|lin_api_|ntn_|shp(?:at|ss|ca|pa)_|do[opr]_v1_": r"[A-Za-z0-9]{30,}",
    r"pypi-|dckr_pat_|hv[sb]\.|sq0(?:atp|csp)-|wandb_v1_|ATATT|glsa_|PMAK-|xkeysib-": r"[\w=-]{22,}",
    r"SG\.": r"[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    r"SK|AC|key-|dapi": r"[0-9a-f]{32}",  # Twilio, Mailgun, Databricks
    r"[0-9]{8,10}:AA": r"[\w-]{30,}",  # Telegram
    r"eyJ": r"[\w-]{8,}\.[\w-]{2,}\.[\w-]*",  # JSON Web Token
}
_API_KEY = re.compile(
    rf"(?<![\w-])(?:{'|'.join(f'(?:{prefix}){body}' for prefix, body in _KEY_BODIES_BY_PREFIX.items())})"
    r"(?![A-Za-z0-9])",
    re.A,
)


def find_api_keys(text: str, start: int, end: int) -> Spans:
    """Yield the keys with a vendor's prefix in `text[start:end]`."""
    # Names such as "sk-learn-compatible-estimators" have no digit and no uppercase letter.
    return (match.span() for match in _API_KEY.finditer(text, start, end) if re.search("[0-9A-Z]", match[0]))


def is_random_string(value: str) -> bool:
    """Return whether `value` alternates between letters, digits and cases more often than words and versions do."""
    if re.fullmatch(r"[0-9a-fA-F]{16,}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value):
        return not value.isdigit()
    word_length = sum(map(len, re.findall(r"[A-Z][a-z]{3,}|(?<![A-Za-z0-9])[a-z]{3,}(?![a-z]*[0-9]+[A-Za-z])", value)))
    transition_count = len(re.findall(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z])", value))
    min_length = 8 if re.search("[0-9]", value) else 20
    return len(value) >= min_length and word_length < 0.6 * len(value) and transition_count >= max(2, len(value) // 16)


_TOKEN_LABELS = (
    r"secret|token|cookie|credentials?|session[ _.-]?(?:id|key)|sess_?id|(?:api|access|secret|account"
    r"|private|auth|client"
    r"|licen[cs]e|subscription|product|activation|encryption|signing|master|recovery|app"
    r"|shared)[ _.-]?(?:key|schlüssel)"
    r"|clé (?:api|secrète)|jeton|токен|密钥|令牌|トークン|apiキー|토큰"
)
_TOKEN_LABEL = re.compile(rf"(?=[acejlmprstт密令ト토])(?:{_TOKEN_LABELS})", re.I)
_TOKEN_VALUE = r"[A-Za-z0-9_+/~%-][A-Za-z0-9_+/~%.!*$-]{6,4000}(?<![.!])={0,2}"
_ASSIGNED_TOKEN = re.compile(
    rf"""(?:[_.-]?(?:key|value|id|base))?(?:\\?["']|\*\*?)?(?:</\w+>\s*<value>|>"""
    rf"""|[ \t]{{0,20}}(?:=>|[:=|\t])(?:\*\*? )?\s{{0,20}}"""
    rf"""| (?:is|was|ist|lautet|est|es|-):? |[ 是は는])(?:\\?["'`])?({_TOKEN_VALUE})(?![A-Za-z0-9(\[@]|://)""",
    re.I,
)
_STANDALONE_TOKEN = re.compile(rf"""(?<![^\s"'`(\x80-\uffff]){_TOKEN_VALUE}(?![A-Za-z0-9(\[@]|://)""")
_CODE_OR_PATH = re.compile(
    r"^0x[0-9a-fA-F]+$|^[A-Z_0-9]+_[A-Z_]+\d?$|^(?:[A-Za-z_]\w*\.)+(?:[A-Za-z_]+|[A-Z]+_[A-Z_]+\d)$"
    r"|^(?:[~.]?/[\w.-]+){2,}/?$(?<!.{40})"
)
_AUTHORIZATION_PREFIX = r"\b(?:bearer|basic) |[?&-](?:sig|signature|key|sid)=|\b(?:sid|session|auth)="
_AUTHORIZATION = re.compile(rf"(?:{_AUTHORIZATION_PREFIX})({_TOKEN_VALUE})", re.I)


def find_labelled_tokens(text: str, start: int, end: int) -> Spans:
    """Yield the random strings that are assigned to, or follow, a label such as "token" in `text[start:end]`."""
    covered_end = 0
    for label in _TOKEN_LABEL.finditer(text, start, end):
        if label.end() < covered_end:
            continue
        if assigned := _ASSIGNED_TOKEN.match(text, label.end()):
            covered_end = assigned.end()
            if _is_token(assigned[1], is_assigned=not assigned[0].startswith(" " + assigned[1])):
                yield assigned.span(1)
                continue
        if not text[label.end() : label.end() + 1].isalpha() or not label[0].isascii():
            match = _find_token_in_sentence(text, label.end(), end)
            if match:
                covered_end = match.end()
                yield match.span()


def _is_token(value: str, is_assigned: bool) -> bool:
    if _CODE_OR_PATH.search(value):
        return False
    has_digit_and_letter = bool(re.search("[0-9]", value) and re.search("[A-Za-z]", value))
    return is_random_string(value) or (is_assigned and len(value) >= 12 and has_digit_and_letter)


def _find_token_in_sentence(text: str, start: int, end: int) -> re.Match[str] | None:
    for candidate in _STANDALONE_TOKEN.finditer(text, start, min(end, start + 80)):
        gap = text[start : candidate.start()]
        if re.search(r"[.!?] [A-Z]|(?:\b(?:commit|sha\w*|hash|id|uuid|request|build|revision)|I[Dd])\W+\Z", gap):
            return None
        match = _STANDALONE_TOKEN.match(text, candidate.start())  # The search window may have truncated it.
        if match and len(match[0]) >= 16 and _is_token(match[0], is_assigned=False):
            return match
    return None


def find_authorization_values(text: str, start: int, end: int) -> Spans:
    """Yield the values of authorization headers, URL signatures and session parameters in `text[start:end]`."""
    for match in _AUTHORIZATION.finditer(text, start, end):
        if len(match[1]) >= 11 and _is_token(match[1], is_assigned="=" in match[0]):
            yield match.span(1)


_COOKIE_HEADER = re.compile(r"""cookies?["']?(?: ?[:=] ?| )["']?(?=[\w.$-]{1,80}=)""", re.I)
_COOKIE_PAIR = re.compile(r"""([\w.$-]{1,80})(?:="?([^\s;"'\0]*+)"?)?(; ?)?""")
_COOKIE_ATTRIBUTES = {"path", "domain", "expires", "max-age", "samesite", "priority", "version", "lang", "locale"}


def find_cookie_values(text: str, start: int, end: int) -> Spans:
    """Yield each value of six or more characters in the `Cookie` and `Set-Cookie` headers of `text[start:end]`."""
    offset = start
    while header := _COOKIE_HEADER.search(text, offset, end):
        offset = header.end()
        while pair := _COOKIE_PAIR.match(text, offset, end):
            offset = pair.end()
            value = (pair[2] or "").rstrip(".,)")
            if len(value) >= 6 and pair[1].lower() not in _COOKIE_ATTRIBUTES and value[0] not in "<${":
                yield pair.start(2), pair.start(2) + len(value)
            if not pair[3]:
                break


MAX_URL_LENGTH = 500
"""A URL on the line after "reset your password:" is searched to this length."""
_LINK_ACTIONS = (
    r"reset|recover|forgot|verif|confirm|activat|invit|magic|unsubscribe|password|passwd|one-?time|sign-?in|login"
)
_URL = re.compile(r"(?:https?://|www\.)[^\s/<>\"']{1,256}+(?P<path>/[^\s<>\"')\]]*+)")
_ACTION_IN_URL = re.compile(rf"(?<![a-z])(?:{_LINK_ACTIONS})|[?&]code=", re.I)
_ACTION_BEFORE_URL = re.compile(
    rf"(?:{_LINK_ACTIONS})\w* (?:link|url|your|my|it (?:at|here|with))\b|link (?:to|for) (?:{_LINK_ACTIONS})", re.I
)
_PUBLIC_RESOURCE = re.compile(r"/(?:commits?|blob|tree|pull|issues|questions|wiki|docs?|browse)/")
_URL_SEGMENT = re.compile(r"[\w~%+.-]{8,}+(?<!\.)={0,2}(?![\w=])|[\w~%+-]{8,}+(?![\w=])")


def find_link_tokens(text: str, start: int, end: int) -> Spans:
    """Yield the random segments of password-reset, sign-in, verification and invitation URLs in `text[start:end]`."""
    for url in _URL.finditer(text, start, min(len(text), end + MAX_URL_LENGTH)):
        is_action = _ACTION_IN_URL.search(url[0].replace("//login.", "//")) or _ACTION_BEFORE_URL.search(
            get_preceding_text(text, url.start(), 80)
        )
        if is_action and not _PUBLIC_RESOURCE.search(url["path"]):
            for segment in _URL_SEGMENT.finditer(text, *url.span("path")):
                if is_random_string(re.sub("%[0-9A-Fa-f]{2}", "-", segment[0])):
                    yield segment.span()


_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:[\s>]|\\[rn])*+(?:(?:Proc-Type|DEK-Info|Version|Comment):.*+|[A-Za-z0-9+/=]{16,}+))++"
    r"(?:(?:[\s>]|\\[rn]|[A-Za-z0-9+/=]){0,60}-----END [A-Z ]{0,40}-----)?"
)


def find_private_keys(text: str, start: int, end: int) -> Spans:
    """Yield the PEM and PGP private key blocks in `text[start:end]`."""
    return (match.span() for match in _PRIVATE_KEY.finditer(text, start, end))


RULES = [
    RedactionRule("SECRET", r"://\S+@", find_url_credentials),
    RedactionRule("SECRET", "|".join(rf"\b(?:{prefix})[\w-]{{8}}" for prefix in _KEY_BODIES_BY_PREFIX), find_api_keys),
    RedactionRule("SECRET", f"(?i){_TOKEN_LABELS}", find_labelled_tokens),
    RedactionRule("SECRET", f"(?i){_AUTHORIZATION_PREFIX}", find_authorization_values),
    RedactionRule("SECRET", r"(?i)cookie", find_cookie_values),
    RedactionRule("SECRET", rf"(?i){_LINK_ACTIONS}|code=", find_link_tokens),
    RedactionRule("SECRET", "PRIVATE KEY", find_private_keys, is_per_line=False),
]

"""Finds e-mail and IP addresses."""

import ipaddress
import re

from stillroom.data.cleaning.redaction.keys import find_url_credentials
from stillroom.data.cleaning.redaction.spans import SPACED_LETTERS, RedactionRule, Spans, get_preceding_text

_LOCAL_CHARACTER = rf"[{SPACED_LETTERS}0-9_.%+'-]"
_DOT = r"\\?\.| ?[\[({](?:dot|DOT)[\])}] ?"
_EMAIL = re.compile(
    rf"(?<!{_LOCAL_CHARACTER})(?<!\\(?=[_.+-]))[.%+'-]*+(?P<local>(?:(?!%40){_LOCAL_CHARACTER}|\\[_.+-])++)"
    rf"(?:\\?@|%40|&#0?64;|&#x40;|&commat;|\\u0040|\\x40"
    rf"| @ (?=[\w.-]{{1,99}}\.(?:com|org|net|edu|de|fr|es|uk)(?![A-Za-z]))"
    rf"| at (?=(?:[a-z0-9-]{{2,40}} dot ){{1,3}}(?:com|org|net|edu|de|fr|es|uk|io)\b)| ?[\[({{](?:at|AT)[\])}}] ?)"
    rf"(?P<domain>(?:[{SPACED_LETTERS}0-9_-]{{1,63}}+(?:{_DOT}| dot )){{1,8}}"
    rf"(?:xn--[a-z0-9]++|[{SPACED_LETTERS}]{{2,24}}+))(?![0-9])"
)
_NON_DOMAIN = re.compile(r"^\d+\.\d+\.|\.(?:png|jpe?g|gif|svg|webp|service|socket|timer|js|css|jar|java|txt|log)$")
_ATTRIBUTE_ACCESS = re.compile(r"^(?:self|this)\.(?!(?:com|org|net|[a-z]{2})$)|\.m[TH]$")


def find_emails(text: str, start: int, end: int) -> Spans:
    """Yield the e-mail addresses in `text[start:end]`, including escaped and obfuscated ones."""
    url_host_offsets = {credentials_end + 1 for _, credentials_end in find_url_credentials(text, start, end)}
    for match in _EMAIL.finditer(text, start, end):
        local_part, domain = match["local"], match["domain"]
        before, after = get_preceding_text(text, match.start("local"), 3), text[match.end() : match.end() + 1]
        is_url_login = before == "://" or match.start("domain") in url_host_offsets
        is_git_remote = local_part == "git" and after in (":", "/")
        is_kerberos_principal = before.endswith("/") and domain.isupper() and not local_part.isupper()
        is_call = after == "(" and len(domain.rpartition(".")[2]) > 3
        is_code = is_call or local_part == "this" or _ATTRIBUTE_ACCESS.search(domain)  # `x@self.weights`, `q@k.mT`
        if not (is_url_login or is_git_remote or is_kerberos_principal or is_code or _NON_DOMAIN.search(domain)):
            yield match.start("local"), match.end()


_IPV4 = re.compile(
    r"(?=[0-9])(?<![A-Za-z0-9])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![A-Za-z0-9]|\.[0-9]{1,3}(?![0-9]))"
)
_VERSION_LABEL = re.compile(
    r"(?:version|versión|\b(?:ver|v|v8|rv|build|release|firmware|fw|driver|patch|update|section|chapter|oid|kernel"
    r"|sdk|bios|(?:upgraded?|updated|downgraded?)(?: from)?))s?(?: (?:is|to|number))?[ \t.:=>\"'(_]*\Z|[=<>~]=\Z",
    re.I,
)
_NETWORK_LABEL = re.compile(
    r"(?:\b(?:ip(?:v4)?|addr(?:ess)?|adresse|dirección|host|dns|nameserver|gateway|router|proxy|inet|ping|ssh|telnet"
    r"|client|peer|server|node|connect\w* (?:to|from)|reach|src|dst)\b(?: (?:is|at|to|of))?[\s:=\"'(\[/]*|://|@)\Z",
    re.I,
)
_PRODUCT_NAME = re.compile(r"(?:[A-Z][A-Za-z]+[ /]|[A-Za-z][-_:])\Z")
_PORT_OR_PREFIX_LENGTH = re.compile(r":[0-9]{2,5}\b|/[0-9]{1,2}\b")
_VERSION_SUFFIX = re.compile(
    r"\.(?:jar|tar|zip|exe|dll|msi|Final|RELEASE|el[0-9]|fc[0-9]+)\b|[-+~](?:[A-Za-z]{2}|[0-9]+[a-z]*\b(?!\.))"
)


def find_ipv4_addresses(text: str, start: int, end: int) -> Spans:
    """Yield the IPv4 addresses in `text[start:end]`, other than those that read as version numbers."""
    for match in _IPV4.finditer(text, start, end):
        octets = [int(octet) for octet in match[0].split(".")]
        # Loopback, wildcard and netmask addresses do not identify a machine.
        if max(octets) > 255 or octets[0] in (0, 255) or octets[:3] == [127, 0, 0]:
            continue
        if not _is_version(octets, get_preceding_text(text, match.start()), text[match.end() : match.end() + 12]):
            yield match.span()


def _is_version(octets: list[int], before: str, after: str) -> bool:
    first, second, third, last = octets
    if (first, second) == (192, 168) or _PORT_OR_PREFIX_LENGTH.match(after):
        return False
    if _VERSION_LABEL.search(before):
        return first < 150
    if _NETWORK_LABEL.search(before) or len(set(octets)) == 1:
        return False
    if _VERSION_SUFFIX.match(after):
        return first < 150 and (first != 10 or not after[1].isalpha() or after[0] == ".")
    if first < 10:
        return second < 60 and third < 30
    if first == 10:
        return bool(re.search(r"(?:Windows|[A-Z][a-z]+/|[a-z]-) ?\Z", before)) and second < 20
    return first < 150 and second < 10 and (third < 30 or not last) and bool(_PRODUCT_NAME.search(before))


_IPV6 = re.compile(r"(?<![A-Za-z0-9_])(?:[0-9A-Fa-f]{1,4}+:|::)[0-9A-Fa-f:.]{1,60}+(?![A-Za-z0-9_])")
_ASSIGNED_IPV6_PREFIX = re.compile(r"[23][0-9a-f]{3}:|f[cdef][0-9a-f]{2}:", re.I)


def find_ipv6_addresses(text: str, start: int, end: int) -> Spans:
    """Yield the IPv6 addresses in `text[start:end]`."""
    for match in _IPV6.finditer(text, start, end):
        candidate = match[0].rstrip(".")
        for address in (candidate, candidate.rpartition(":")[0]):  # A colon or a port may follow.
            if _is_ipv6_address(address):
                yield match.start(), match.start() + len(address)
                break


def _is_ipv6_address(candidate: str) -> bool:
    """Reject code that parses as an address, such as `a::b`, `dead::beef` and the slice `[100::2]`."""
    groups = [group for group in candidate.split(":") if group]
    if len(groups) < 2 or not re.search(r"\d", candidate):
        return False
    is_long = len(groups) >= 3 and max(map(len, groups)) >= 3
    if not (is_long or "." in candidate or _ASSIGNED_IPV6_PREFIX.match(candidate)):
        return False
    try:
        ipaddress.IPv6Address(candidate)
    except ValueError:
        return False
    return True


EMAIL_RULES = [
    RedactionRule(
        "EMAIL",
        r"(?i)\S(?:@|%40|&#0?64;|&#x40;|&commat;|\\u0040|\\x40| @ )[^\s@]+\.|[\[({]at[\])}]| at \S+ dot ",
        find_emails,
    )
]
IP_RULES = [
    RedactionRule("IP", r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]", find_ipv4_addresses),
    RedactionRule(
        "IP", r"(?i)[0-9a-f]{3}::|::[0-9a-f]{1,4}:|:[0-9a-f]{1,4}::|(?::[0-9a-f]{1,4}){6}", find_ipv6_addresses
    ),
]

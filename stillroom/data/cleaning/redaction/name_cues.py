"""Classifies the words around a candidate name by how strongly they indicate a person."""

import re
from enum import IntEnum

from stillroom.data.cleaning.redaction.spans import get_preceding_text
from stillroom.data.cleaning.redaction.word_lists import BRAND_WORDS, NON_PERSON_NOUNS, split_words


class Cue(IntEnum):
    """Evidence from the context of a candidate, in increasing order of strength."""

    NON_PERSON = 0
    """An article, a version number or a noun such as "algorithm"."""
    LOCATION = 1
    """A preposition that usually precedes a place or a product."""
    NONE = 2
    WEAK = 3
    """A word that precedes people and things alike."""
    PERSON = 4
    """A verb or a role that usually refers to a person."""
    ADDRESSED = 5
    """A greeting, a sign-off or a field for a person."""
    EXPLICIT = 6
    """A title, or a phrase such as "my name is"."""


def _split_phrases(phrases: str) -> list[str]:
    return [phrase.strip() for phrase in re.split(r"[,\n]", phrases) if phrase.strip()]


TITLES = frozenset(
    _split_phrases("""
    mr, mrs, ms, miss, mx, dr, prof, herr, herrn, frau, monsieur, madame, mme, mlle, señor, señora, señorita, sr, sra
    srta, doña, signor, signora, sig, dott, senhor, senhora, dhr, mevr, meneer, mevrouw, pani, господин, госпожа, г-н
    г-жа
    """)
)
_NAMING_PHRASES = _split_phrases("""
    my name is, my name's, his name is, her name is, their name is, full name is, last name is, first name is
    surname is, maiden name is, customer's name is, customer name is, under the name, under the name of
    in the name of, i go by, by the name of, mein name ist, ich heiße, ich heisse, je m'appelle, mon nom est
    me llamo, mi nombre es, mi chiamo, mio nome è, meu nome é, me chamo, mijn naam is, ik heet, jag heter, jeg heter
    jeg hedder, mitt namn är, nazywam się, mam na imię, jmenuji se, nimeni on, benim adım, nama saya, tên tôi là
    меня зовут, мене звати, ονομάζομαι, με λένε
""")
_GREETINGS = _split_phrases("""
    hi, hello, hey, hiya, dear, howdy, greetings, morning, afternoon, evening, hi there, welcome, welcome back, attn
    fao, c/o, hallo, liebe, lieber, moin, servus, guten tag, guten morgen, bonjour, bonsoir, salut, cher, chère, hola
    estimado, estimada, querido, querida, buenos días, buenas tardes, ciao, gentile, buongiorno, salve, olá, oi
    prezado, prezada, bom dia, boa tarde, beste, hoi, geachte, hej, hei, cześć, dzień dobry, witam, merhaba, sayın
    привет, здравствуйте, уважаемый, уважаемая, добрый день, дорогой, дорогая, γεια, thanks, thank you, thx, cheers
    regards, rgds, sincerely, faithfully, truly, yours, best, wishes, warmly, respectfully, br, in advance
    thanks again, thanks a lot, so much, take care, talk soon, signed, sorry, congratulations, grüße, grüßen, grüsse
    gruß, gruss, mfg, vg, lg, danke, dank, cordialement, salutations, merci, amicalement, à vous, saludos, saludo
    atentamente, gracias, saluti, grazie, atenciosamente, cumprimentos, obrigado, obrigada, abraços, groet, groeten
    bedankt, hälsningar, hilsen, mvh, pozdrawiam, terveisin, saygılarımla, уважением, спасибо
""")
_NAME_FIELDS = _split_phrases("""
    full name, first name, last name, given name, family name, maiden name, customer name, contact name, client name
    patient name, employee name, your name, surname, forename, firstname, lastname, fullname, cardholder, holder
    name on card, name on the card, name on account, name on the account
    vorname, nachname, prénom, apellido, apellidos, cognome, achternaam, фамилия, фио
""")
_PERSON_FIELDS = _split_phrases("""
    name, author, assignee, owner, sender, recipient, cc, bcc, by, attention, signature, contact person
    point of contact, poc, submitter, approver, reviewer, ship to, bill to, nom, nombre, nome, naam, namn, navn, imię
    имя
""")
_ROLES = _split_phrases("""
    customer, client, caller, requester, requestor, reporter, contact, patient, employee, colleague, coworker
    co-worker, manager, supervisor, boss, assistant, secretary, agent, technician, engineer, representative, rep
    advisor, adviser, accountant, lawyer, director, ceo, cfo, cto, intern, hire, starter, contractor, tenant
    landlord, guest, passenger, applicant, candidate, student, teacher, member, subscriber, buyer, seller, payee
    beneficiary, user, friend, neighbour, neighbor, wife, husband, partner, spouse, son, daughter, mother, father
    mum, mom, dad, brother, sister, uncle, aunt, cousin, holder, cardholder, contact person, point of contact, kunde
    kundin, kunden, kollege, kollegin, ansprechpartner, ansprechpartnerin, mitarbeiter, mitarbeiterin, cliente
    collègue, contacto, contato, compañero, compañera, klant, клиент, клиента, сотрудник
""")
_PERSON_PHRASES = _split_phrases("""
    i am, i'm, im, ask, asked, ask for, tell, told, contacted, email, emailed, e-mail, phoned, rang, met, meet, thank
    cc, cc'd, cc'ing, ccing, copying, notify, inform, informed, remind, invite, speak to, speak with, spoke to
    spoke with, spoken to, spoken with, speaking to, speaking with, talk to, talk with, talked to, talked with
    talking to, chatted with, meeting with, touch with, check with, checked with, follow up with, reach out to
    reached out to, write to, reply to, behalf of, attention of, care of, addressed to, assigned to, assign to
    escalated to, belongs to, registered to, payable to, thanks to, according to, loop in, looping in, looped in
    waiting on, heard from, call from, email from, message from, reported by, raised by, submitted by, requested by
    approved by, signed by, opened by, written by, reviewed by, handled by, contributed by, sent by, served by
    helped by, name is, name was, account for, ich bin, hier ist, hier spricht, je suis, contacter, contactez, soy
    habla, contactar a, sono, sou, ik ben, jestem
""")
_WEAK_PHRASES = _split_phrases("""
    this is, it's, it is, is, was, to, for, from, with, by, under, reach, call, called, named, ping, message, text
    let, give, gave, send, sent, pay, paid, help, add, if, when, that, but, because, as, per, von, an, mit, für, de
    à, avec, pour, con, para, a, от, для
""")
_NON_PERSON_PHRASES = _split_phrases("""
    the, an, my, our, your, their, its, this, these, those, new, latest, old, using, use, uses, used, install
    installed, installing, uninstall, reinstall, upgrade, upgraded, upgrade to, run, runs, running, launch, restart
    download, bought, enable, disable, configure, import, class, der, die, das, dem, ein, eine, einen, le, la, les
    un, une, el, los, las, una
""")
_LOCATION_PHRASES = _split_phrases(
    "in, on, at, near, into, via, inside, moved to, fly to, flight to, travel to, nach, en"
)

_TECHNICAL_ROLES = ("client", "user", "agent", "member", "manager", "partner", "assistant", "director", "contact")

_CUES_BEFORE = {
    phrase: cue
    for cue, phrases in (
        (Cue.NON_PERSON, [*_NON_PERSON_PHRASES, *BRAND_WORDS]),
        (Cue.LOCATION, _LOCATION_PHRASES),
        (Cue.WEAK, _WEAK_PHRASES),
        (Cue.PERSON, [*_ROLES, *(f"{role} {verb}" for role in _ROLES for verb in ("is", "named")), *_PERSON_PHRASES]),
        (Cue.ADDRESSED, _GREETINGS),
        (Cue.EXPLICIT, [*TITLES, *_NAMING_PHRASES, *_NAME_FIELDS]),
    )
    for phrase in phrases
}
_FIELD_CUES = (
    dict.fromkeys(
        ("from", "to", "von", "an", "de", "à", "para", "fra", "til", "från", "van", "aan", "от", "кому"), Cue.WEAK
    )
    | dict.fromkeys([*_ROLES, *_PERSON_FIELDS], Cue.ADDRESSED)
    | dict.fromkeys(_NAME_FIELDS, Cue.EXPLICIT)
    | dict.fromkeys(("client", "user", "agent", "member", "manager", "owner", "by", "partner"), Cue.PERSON)
)
_LAST_WORDS = {phrase.split()[-1] for phrase in _CUES_BEFORE | _FIELD_CUES}
_CLAUSE_BOUNDARY = re.compile(r"[\n.,;:!?]")
_GAP_CHARACTERS = " \t\n,.:;!=|>\"'*([-—"
_WORD = re.compile(r"[^\W_]+(?:['/-][^\W_]+)*")
_MAX_PHRASE_WORDS = 4


def get_preceding_cue(text: str, start: int) -> Cue:
    """Return the evidence in the words of `text` that end at `start`."""
    before = get_preceding_text(text, start, 48)
    if before.rpartition("\n")[2] == "Name ":  # A row of an HTML table, whose cells are joined by spaces.
        return Cue.PERSON
    phrase_text = before.rstrip(_GAP_CHARACTERS)
    last_word = phrase_text[phrase_text.rfind(" ") + 1 :].lstrip("<([\"'*").lower()
    if not last_word[-1:].isalpha() or (last_word.isalpha() and last_word not in _LAST_WORDS):
        return Cue.NONE
    return _get_phrase_cue(_CLAUSE_BOUNDARY.split(phrase_text)[-1], before[len(phrase_text) :])


def _get_phrase_cue(clause: str, gap: str) -> Cue:
    """Return the cue of the longest phrase that ends `clause`, which `gap` separates from the candidate."""
    if not clause[-1:].isalpha() or clause.endswith(("MS", "MX", "SR")):
        return Cue.NONE
    words = _WORD.findall(clause.lower())[-_MAX_PHRASE_WORDS:]
    is_field = gap != " " and (re.search(r"[:=|\t>]", gap) or (gap == "\n" and len(words) <= 2) or gap == " - ")
    for index in range(len(words)):
        phrase = " ".join(words[index:])
        if is_field and phrase in _FIELD_CUES:
            is_other_name = phrase == "name" and clause.strip(_GAP_CHARACTERS) not in ("Name", "NAME")
            return Cue.WEAK if is_other_name else _FIELD_CUES[phrase]
        if phrase in _TECHNICAL_ROLES and re.search(r"[A-Z]\w+ [A-Z]\w+\Z", clause):  # "Hadoop Client Runtime"
            return Cue.NONE
        if phrase in _CUES_BEFORE:
            return _CUES_BEFORE[phrase] if gap == " " else _get_cue_across_gap(phrase, gap)
    return Cue.NONE


def _get_cue_across_gap(phrase: str, gap: str) -> Cue:
    cue = _CUES_BEFORE[phrase]
    if phrase in TITLES:
        return cue if gap in (".", ". ") else Cue.NONE
    if cue == Cue.ADDRESSED:
        return cue
    is_same_clause = not gap.strip(" \"'*(:") or (cue == Cue.PERSON and gap == ", " and phrase in _ROLES)
    return cue if is_same_clause else Cue.NONE


_PERSON_PREDICATE = re.compile(
    r"(?: (?:has|had|just|also|already|never|then))?"
    r" (?:wrote|writes|said|told|asked|called|phoned|rang|emailed|e-mailed|replied|complained|mentioned"
    r"|commented|thinks"
    r"|forgot|spoke|speaking|here(?=[,:!]|\. [A-Z]| from| again)|from (?:the )?(?:\w+ )?(?:team|department"
    r"|office|hr|it|sales|accounting"
    r"|accounts|finance|support|marketing|legal)|(?:is|was) (?:out|on (?:leave|holiday|vacation)|locked out"
    r"|(?:my|our|the|a) "
    r"(?:\w+ )?(?:customer|contact|manager|colleague|holder))|and i|schrieb|a écrit|escribió|ha scritto"
    r"|escreveu|schreef"
    r"|skrev|написала?|пишет)\b"
    r"|, (?:(?:can|could|would|will|did|do|are|have) you|please|thanks|thank you|(?:my|our|your|a) (?:\w+ )?(?:customer"
    r"|manager|colleague)|who)\b"
    r"|(?:'s) (?:laptop|phone|e-?mail|account|manager|password|desk|address|ticket|order|card|computer"
    r"|mailbox|request)\b",
    re.I,
)
_WEAK_PREDICATE = re.compile(
    r" (?:says|asks|wants|needs|reported|reports|requested|confirmed|approved|sent|left|joined|cannot|can't|will|would"
    r"|from|and)\b|'s |: ",
    re.I,
)
_CONTACT_DETAILS = re.compile(r"\"?,?[ \n](?:[<(\[](?:mailto:)?[\w.+-]{1,64}@|[<(]\0)")
_NON_PERSON_PREDICATE = re.compile(
    r" (?:v?[0-9]+(?:\.[0-9x]+)+|[0-9]{1,4}(?![\w:/-]| [A-Z0-9(])(?<!19..)|[A-Z][0-9]+\b|crash|freez|froze"
    r"|hangs|fails|throws"
    r"|is (?:down|slow|not responding|installed)|(?:won't|does not|doesn't|will not) (?:start|open|load"
    r"|launch|boot|install|sync))"
    r"|[®™]| ?=|\(\)"
)
_NEXT_WORD = re.compile(r"(?P<possessive>'s?)?[ -](?P<first>[^\W\d_]+)")
_NOUNS_OWNED_BY_PEOPLE = split_words("""
    app application bank browser build client company desktop group license printer router server software team system
    test version support dashboard database store
""")


def has_person_predicate(text: str, end: int) -> bool:
    """Return whether `get_following_cue(text, end)` is at least `Cue.PERSON`, at a lower cost."""
    return bool(_CONTACT_DETAILS.match(text, end) or _PERSON_PREDICATE.match(text, end))


def get_following_cue(text: str, end: int) -> Cue:
    """Return the evidence in the words of `text` that start at `end`."""
    if _CONTACT_DETAILS.match(text, end):
        return Cue.ADDRESSED
    if _PERSON_PREDICATE.match(text, end):
        return Cue.PERSON
    if words := _NEXT_WORD.match(text, end):
        noun = words["first"].lower()
        if noun in NON_PERSON_NOUNS and not (words["possessive"] and noun in _NOUNS_OWNED_BY_PEOPLE):
            return Cue.NON_PERSON
    if _NON_PERSON_PREDICATE.match(text, end):
        return Cue.NON_PERSON
    return Cue.WEAK if _WEAK_PREDICATE.match(text, end) else Cue.NONE


_PRONOUN = re.compile(
    r"\b(?:[Mm]y|me|I(?<!War I)(?:'m|'ve| am| have| was| can| need)|[Ww]e|[Oo]ur|[Yy]our?|[Ii]ch|[Jj]e|vous)\b"
)
_SUPPORT_WORDS = (
    "please",
    "thank",
    "customer",
    "ticket",
    "invoice",
    "refund",
    "mail",
    "password",
    "laptop",
    "bitte",
    "merci",
    "我的",
    "我是",
    "请",
    "請",
    "您",
    "客户",
    "ます",
    "です",
    "니다",
)
_EAST_ASIAN_CHARACTER = re.compile("[\u3041-\u9fff\uac00-\ud7a3]")
_GERMAN_WORD = re.compile(r"\b(?:[Dd](?:er|ie|as|en)|und|ist|nicht|[Ss]ie|für|mit|zu[mr]?|ein|eine|auf|[Ii]ch)\b")
_SHORT_LINE_LENGTH = 200


def is_correspondence(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is in a short line or near words of a message, and not in expository prose."""
    before = get_preceding_text(text, start, _SHORT_LINE_LENGTH).rpartition("\n")[2]
    after = text[end : end + _SHORT_LINE_LENGTH].partition("\n")[0]
    context = f"{before} {after}"
    # An East Asian character carries about as much as three letters.
    if len(before) + len(after) + 2 * len(_EAST_ASIAN_CHARACTER.findall(context)) < _SHORT_LINE_LENGTH:
        return True
    lowercase_context = context.lower()
    # Expository prose has first-person pronouns only in quotations.
    return any(word in lowercase_context for word in _SUPPORT_WORDS) or (
        '"' not in context and bool(_PRONOUN.search(context))
    )


def is_german(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is in German text, where every noun is capitalized."""
    return bool(_GERMAN_WORD.search(text, max(0, start - 60), end + 60))

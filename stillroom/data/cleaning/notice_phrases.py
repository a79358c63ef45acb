"""Regular-expression fragments for gateway banners, virus footers and legal notices, matched case-insensitively.

RE2 also compiles `OPENING`, so it uses no look-around or possessive quantifier.
"""

THIS_MESSAGE = (
    r"this (?:e-?mail|message|mail|communication|transmission|electronic (?:mail|message))"
    r"|diese (?:e-?mail|nachricht|mail)|ce (?:message|courriel|mail|courrier)|cet e-?mail"
    r"|est[ea] (?:mensaje|correo|e-?mail|mensagem)|quest[ao] (?:e-?mail|mail|messaggio)|il presente messaggio"
    r"|d(?:it|eze) (?:e-?mail|bericht|mail)|denn[ea] (?:e-?mail|mail|e-post|meddelelse)"
    r"|detta (?:e-post|meddelande|mail)"
    r"|ta wiadomość|это (?:письмо|сообщение)|данное (?:письмо|сообщение)|このメール|本メール|此邮件|本邮件"
)
_THE_CONTENT = (
    r"the (?:information|contents?) (?:contained |transmitted )?(?:in|of) this|the information transmitted"
    r"|der inhalt dieser|la información (?:contenida )?(?:en|de) este|le informazioni contenute"
    r"|de informatie (?:in|verzonden)"
)
_WARNING = (
    "caution|warning|attention|alert|achtung|vorsicht|warnung|avertissement|precaución|atención|advertencia|attenzione"
    "|atenção|cuidado|let op|waarschuwing|advarsel|varning|uwaga|внимание|注意|警告"
)
_EXTERNAL = r"extern(?:al|e|o|a)?(?: (?:e-?mail|mail|sender|message))?|(?:correo|e-?mail|courriel|message) extern[eo]"
LABEL = (
    rf"{_WARNING}|{_EXTERNAL}|(?:e-?mail |legal )?disclaimer|(?:confidentiality|legal|important|privacy) "
    r"(?:notice|note|statement)|notice|important|confidential(?:ity)?|aviso(?: legal| de confidencialidad)?"
    r"|(?:wichtiger |vertraulichkeits)?hinweis|avis de confidentialité"
)
_IF_MISDELIVERED = (
    r"if you(?: are|['’]re) not (?:the|an?) (?:\w+ ){0,2}(?:recipient|addressee)"
    r"|if you (?:have )?received? (?:this|it) (?:[\w-]+ ){0,3}(?:in error|by mistake)"
    r"|(?:wenn|falls|sollten) sie nicht der (?:richtige|beabsichtigte|vorgesehene)"
    r"|si vous n['’]êtes pas (?:le|l['’]un des) destinataire|si vous (?:avez reçu|recevez) ce \w+ par erreur"
    r"|si (?:usted )?no es (?:usted )?el destinatario|si (?:usted )?(?:lo )?ha recibido (?:este \w+ )?por error"
    r"|se (?:você )?não (?:for|é) o destinatário|se non (?:siete|sei|è) (?:il|i) destinatari"
    r"|se (?:lo )?avete ricevuto (?:\w+ ){0,2}per errore"
    r"|(?:indien|als) u niet de (?:geadresseerde|beoogde)"
)
_DO_NOT_CLICK = (
    r"(?:do not|don['’]t|never) (?:click|open|follow|reply)|(?:use|exercise) caution|be (?:careful|cautious)"
    r"|think before you|never share your|klicken sie (?:nicht|auf keine)|öffnen sie keine"
    r"|ne cliquez|n['’]ouvrez|no (?:haga|hagas) clic"
    r"|no abra|non (?:fare clic|cliccare|aprire)|não (?:clique|abra)|klik (?:niet|ikke)|open geen|klicka inte"
    r"|nie klikaj|не (?:переходите|открывайте)"
)
_SAVE_PAPER = (
    r"(?:please )?(?:consider|think (?:of|about)) the environment before print|bitte denken sie an die umwelt"
    r"|pensez à l['’]environnement avant|n['’]imprimez ce|antes de imprimir este"
)
_FIRST_CONTACT = r"(?:you|some people who received this message) don['’]t often get e-?mail from"
_VIRUS_FREE = r"virus-free|virenfrei|sans virus|libre de virus|no virus(?:es)? (?:was |were )?found in this"

OPENING = (
    rf"{THIS_MESSAGE}|{_THE_CONTENT}|(?:{LABEL})(?:[^\w\n]*$| ?[:!\]*]| [-–])|{_IF_MISDELIVERED}"
    rf"|{_SAVE_PAPER}"
    rf"|{_FIRST_CONTACT}|{_VIRUS_FREE}|l['’]absence de virus|el software de antivirus|scanned by"
    r"|(?:any|the) (?:views|opinions) (?:\w+ \w+ )?(?:expressed|presented)|the sender of this|this footnote"
    r"|although this e-?mail|privileged.{0,5}confidential information"
)
"""How the first sentence of a notice starts."""
_SUBJECT = rf"^[\W_]*+(?:(?:{LABEL})[\W_]++){{0,3}}(?:{THIS_MESSAGE}|{_THE_CONTENT})"

PERSONAL_WORD = (
    "(?-i:I)|me|my|mine|why(?! this is important)|however|unfortunately|blocked|quarantined|bounced"
    "|but(?! not limited)|ich|meine?|aber|leider|je|mon|mais|pero|ik|mijn"
)
"""A sentence with one of these words was written by a person."""
NOTICE_MENTION = (
    r"banners?|disclaimers?|footers?|boilerplate|(?:this|following) (?:text|notice|warning|wording|line)|below"
    r"|(?:gets?|got|sees?|shows?|adds?) an? (?:\w+ )?(?:warning|notice)"
)
"""A notice that follows a sentence with one of these words is being discussed."""

_OUTSIDE = (
    r"outside|external|außerhalb|externen|extérieur|externe|fuera de|extern[oa]|esterno|fora da|buiten|uden ?for"
    r"|utenfor|utanför|ekstern|spoza|внешн|извне|外部|社外"
)
CONCLUSIVE_BANNER = (
    rf"{_SUBJECT} (?:has )?(?:originate[ds]|came|comes|(?:was|been) sent|is) from (?:outside (?:of )?(?:the|your|our) "
    rf"(?:organi[sz]ation|company)|an external (?:sender|source))\W*$|^\W*(?:{_FIRST_CONTACT}) "
    r"|^\W*external (?:e-?mail|sender)\W+(?:use|exercise) caution\W*$"
    rf"|^\W*(?:{_WARNING})\W+the sender of this (?:e-?mail|message) (?:could not|cannot) be (?:validated|verified)"
    rf"|^\W*(?:{_WARNING})\W+external (?:e-?mail|sender|message)\W*$"
)
BANNER_CLAUSES = [
    rf"(?:{_SUBJECT}|the sender of this e-?mail is).{{0,60}}(?:{_OUTSIDE})",
    rf"^\W*+(?:(?:{_WARNING})\W*+(?:{_EXTERNAL}|(?:{THIS_MESSAGE}).{{0,60}}(?:{_OUTSIDE}))|(?:{_EXTERNAL})\W*+"
    rf"(?:$|{THIS_MESSAGE}|{_DO_NOT_CLICK}))",
    rf"(?:{_DO_NOT_CLICK}).{{0,80}}(?:(?:any|an?) (?:link|attachment)|links|länkar|attachments|anhänge|liens|pièces"
    r"|enlaces|adjuntos|allegati|bijlagen|ссылк)|^treat (?:\w+ )?(?:\w*links|attachments).{0,60}with (?:care|caution)"
    r"|^think before you click"
    r"|(?:リンク|添付ファイル).{0,30}(?:注意|ないで)|请勿(?:点击|打开)",
    r"(?:unless|only if) you (?:recogni[sz]e|trust|know|(?:can |have )?verif\w+|(?:are |were )?expect)",
    r"^learn why this is important|^this message came from outside|^report (?:suspicious|phishing)",
]

_VIRUS = r"virus|viren|malware|spam|вирус"
_SCANNED = rf"{_SUBJECT}.{{0,40}} (?:scanned|checked|swept)"
_BY_PRODUCT = r"by (?:the )?(?-i:[A-Z])"
_SCANNER_NAME = rf"{_VIRUS}|security|messagelabs|mimecast|scanner"
CONCLUSIVE_VIRUS_FOOTER = (
    rf"{_SCANNED} (?:for .{{0,20}}(?:{_VIRUS}).{{0,70}}{_BY_PRODUCT}|{_BY_PRODUCT}.{{0,60}}(?:{_SCANNER_NAME}))"
    rf"|{_SUBJECT} has been (?:scanned|checked) for (?:known )?viruses(?: and (?:malware|spam))?\.?$"
    rf"|{_SUBJECT} is free (?:from|of) viruses|^scanned {_BY_PRODUCT}.{{0,60}}(?:{_SCANNER_NAME})\w*\.?$"
    r"|^this footnote (?:also )?confirms that|^although this e-?mail.{0,60}viruses.{0,80}(?:liability|responsibility)"
    rf"|{_SUBJECT} (?:wurde von|è stat[ao] (?:controllat|esaminat|analizzat)|foi (?:verificad|escanead)"
    rf"|is gecontroleerd|ha sido analizado).{{0,80}}(?:{_VIRUS})"
    rf"|^\W*(?:{_VIRUS_FREE})(?: (?:\w+ )?(?:message|e-?mail)\.?$|\. ?www\.)"
    r"|^l['’]absence de virus dans ce|^el software de antivirus \w+ ha analizado"
)
VIRUS_FOOTER_CLAUSES = [
    rf"^\W*(?:{_VIRUS_FREE})\W*$|{_SCANNED} for .{{0,20}}(?:{_VIRUS})",
    r"^(?:checked|scanned) by |www\.(?:avast|avg)\.com|^version: [\d.]+ / virus database",
    r"believed to be clean|found to be (?:clean|virus.free)|^for more information,? (?:please )?visit"
    r"|^no threats (?:were )?(?:found|detected)",
]

CONCLUSIVE_LEGAL_NOTICE = (
    rf"^[\W_]*+(?:{_SAVE_PAPER})|^this email is a service from |^\W*(?:{_IF_MISDELIVERED}).{{0,200}}"
    r"(?:sender|delete|destroy|prohibited|absender|expéditeur|remitente|remetente|mittente|afzender)"
)
LEGAL_NOTICE_CLAUSES = [
    rf"{_SUBJECT}.{{0,200}}(?:confiden[tcz]i[ae]l|privileged|proprietary|vertraulich|riservat|vertrouwelijk"
    r"|fortrolig|konfidentiell|poufn|конфиденциальн|機密|保密)|^privileged.{0,5}confidential information may",
    r"(?:(?:intended|meant) (?:\w+ )?(?:solely|only|exclusively)|(?:solely|only|exclusively) (?:intended )?for"
    r"|for the (?:sole|exclusive) use|intended for the use).{0,60}(?:recipient|addressee|individual|person|entity)"
    r"|ausschließlich für.{0,40}(?:adressat|empfänger)|exclusi\w+.{0,40}destinat|uitsluitend (?:bestemd|bedoeld)"
    r"|esclusivamente.{0,40}destinat|intended for the (?:\w+ )?(?:recipient|addressee).{0,40}only",
    _IF_MISDELIVERED,
    r"(?:notify|inform|contact|tell|advise) (?:the sender|the system manager|us)(?: (?:immediately|and|by)\b|[,.])"
    r"|(?:delete|destroy) (?:it|all copies|th(?:is|e) (?:original|e-?mail|message)).{0,40}(?:system|copies|immediately)"
    r"|informieren sie.{0,30}absender|(?:avertir|informer|prévenir).{0,30}expéditeur",
    r"(?:disclos|disseminat|distribut|copying|kopieren|weitergabe|diffusion|divulga|reproduc).{0,200}"
    r"(?:prohibited|forbidden|unlawful|unauthori[sz]ed|nicht gestattet|untersagt|interdite?|prohibid|vietat|proibid)"
    r"|(?:must|should|may) not (?:\w+,? ){0,3}(?:disclose|disseminate|distribute)"
    r"|access .{0,40}by anyone else is unauthori[sz]ed|^(?:any )?unauthori[sz]ed use is (?:strictly )?prohibited"
    r"|^it is strictly (?:forbidden|prohibited) to (?:share|copy|disclose)",
    r"(?:views|opinions) (?:\w+ \w+ )?(?:expressed|presented).{0,60}(?:those of|author)",
    r"not necessarily (?:represent|reflect|those)|accepts? no (?:liability|responsibility)"
    r"|(?:does not|cannot) accept (?:any )?(?:liability|responsibility)|cannot be guaranteed to be secure",
    r"(?:may (?:also )?(?:be|contain)|is) (?:\w+ ){0,2}(?:legally privileged|exempt from disclosure)",
    rf"^[\W_]*+(?:(?:legal |e-?mail )?disclaimer|confidentiality \w+|aviso legal)[\W_]++"
    rf"(?:{THIS_MESSAGE}|{_THE_CONTENT})",
]

"""Regular-expression fragments for the text that mail clients and senders put around a message.

Both Python's `re` and RE2 compile these, case-insensitively, so they use no look-around or possessive quantifier.
"""

# Attribution lines: "On 5 March 2024, Ann wrote:"
WROTE = (
    "wrote|writes|schrieb|geschrieben|écrit|escribió|ha scritto|escreveu|schreef|geschreven|skrev|kirjoitti|napisał"
    "|pisze|napsal|napísal|írta|a scris|yazdı|έγραψε|написал|написав|пишет|пише|כתב|كتب|menulis|đã viết|เขียนว่า"
    "|写道|寫道|작성|書きました|のメール"
)
ON_DATE = "On|At|Am|Le|El|Il|Em|Op|Den|Dne|Dňa|W dniu|În|Στις|Pada|Vào|In a message dated"

# Separator lines: "-----Original Message-----"
ORIGINAL_MESSAGE = (
    "original (?:message|e-?mail|appointment)|reply message|ursprüngliche nachricht|original-?nachricht"
    "|message d['’]origine|(?:message|mail|e-mail|courriel) original|mensaje original|messaggio originale"
    "|mensagem original|oorspronkelijk bericht|origineel bericht|oprindelig meddelelse|opprinnelig melding"
    "|ursprungligt meddelande|originalmeddelande|alkuperäinen viesti|oryginalna wiadomość|wiadomość oryginalna"
    "|původní (?:zpráva|e-mail)|pôvodná správa|eredeti üzenet|mesaj original|özgün ileti|orijinal mesaj"
    "|αρχικό μήνυμα|исходное сообщение|вихідне повідомлення"
    "|原始邮件|邮件原件|原始郵件|元のメッセージ|원본 (?:메시지|메일)"
)
FORWARDED_MESSAGE = (
    "(?:begin )?forwarded message|(?:anfang der )?weitergeleiteten? nachricht|message transféré"
    "|début du message (?:réexpédié|transféré)|(?:inicio del )?mensaje reenviado|(?:inizio )?messaggio inoltrato"
    "|mensagem (?:re)?encaminhada|(?:begin )?doorgestuurd bericht|videresendt (?:meddelelse|melding|mail)"
    "|vidarebefordrat (?:meddelande|brev)|välitetty viesti|wiadomość przekazana|přeposlaná zpráva"
    "|továbbított üzenet|iletilen ileti|пересылаемое сообщение|пересланное сообщение"
    "|转发的?邮件|転送メッセージ|전달된 메일"
)
REPLY_ABOVE = (
    "(?:reply|write|respond) above this line|oberhalb dieser (?:linie|zeile)|au-dessus de cette ligne"
    "|encima de esta línea|sopra questa riga|acima desta linha|boven deze (?:lijn|regel)"
)

# Header fields
SENDER_FIELD = (
    "from|von|de|da|van|fra|från|lähettäjä|od|feladó|de la|kimden|gönderen|από|от|від|מאת|من|dari|từ|จาก"
    "|发件人|寄件者|寄件人|差出人|送信者|보낸 ?사람|expéditeur|absender|remitente"
)
SENT_FIELD = (
    "sent|gesendet|envoyé(?: le)?|enviad[oa](?: el| em)?|inviato|verzonden|sendt|skickat|lähetetty|wysłan[eo]"
    "|odesláno|odoslané|elküldve|küldve|trimis|gönderildi|gönderilme|gönderme tarihi|στάλθηκε|отправлено|надіслано"
    "|נשלח|تم الإرسال|تاريخ الإرسال|dikirim|terkirim|đã gửi|ส่ง|发送时间|已发送|寄件日期|傳送時間|送信日時|보낸 날짜"
)
DATE_FIELD = (
    "date|datum|dátum|dato|data|fecha|päivämäärä|tarih|ημερομηνία|дата|תאריך|التاريخ|tanggal|日期|日付|日時|날짜"
)
SUBJECT_FIELD = (
    "subject|betreff|objet|sujet|asunto|oggetto|assunto|onderwerp|emne|ämne|aihe|temat|předmět|predmet|tárgy"
    "|subiect|konu|θέμα|тема|נושא|الموضوع|subjek|perihal|chủ đề|เรื่อง|ชื่อเรื่อง|主题|主旨|件名|제목"
)
OTHER_FIELD = (
    "to|cc|bcc|reply-to|importance|attachments|an|kopie|antwort an|wichtigkeit|anlagen|à|a|pour|cci|copie à"
    "|répondre à|pièces jointes|para|cco|responder a|importancia|aan|til|till|kopi|kopia|kopio|vastaanottaja|do|dw"
    "|komu|kópia|címzett|másolatot kap|către|kime|bilgi|προς|кому|копия|копія|אל|עותק|إلى|نسخة|kepada|đến|tới|ถึง"
    "|收件人|收件者|抄送|副本|宛先|받는 ?사람|참조"
)
TRANSPORT_FIELD = (
    "received|return-path|delivered-to|message-id|in-reply-to|references|mime-version|user-agent|content-[a-z-]+"
    "|dkim-signature|x-[a-z0-9-]+"
)
TICKET_ID_FIELD = r"(?:ticket|case)[ -]?(?:id|number|no\.?|nr\.?|#)"
TICKET_FIELD = "requester|status|priority|assignee|assigned to|created(?: at)?|updated|channel|queue|group"
REPLY_PREFIX = "re|aw|sv|antw|odp|res|rif|ynt|vá|απ|ответ|答复|回复|回覆|회신"
AMBIGUOUS_PREFIX = "vs|r"
"""`VS:` marks a reply in Finnish but a forward in Danish, and `R:` also names a programming language."""
FORWARD_PREFIX = "fwd?|wg|tr|rv|enc|vb|vl|pd|doorst|ilt|转发|轉寄|転送|전달"

# Words with which a sender refers to the mail below their own text.
REFERENCE_WORD = (
    r"below|beneath|underneath|in-?line|in (?:red|blue|green|yellow|bold|caps|capitals|italics|colou?r)|highlighted"
    r"|answers|answered|comments|responses|replies|my notes|wrote|complain(?:s|ed|ing)|antworten|réponses|respuestas"
    r"|(?:each|every|all)(?: of)?(?: your| the)? (?:points?|questions?)"
    r"|fy[ia]|fwd?|forward(?:ed|ing)|re-?sending|passing (?:this|it)"
    r"|(?:adding|looping|copying|cc['’]?ing)(?: in)? (?:you|support|help ?desk|(?-i:[A-Z])\w+"
    r"|(?:the|our|my) (?:\w+ )?(?:team|desk|helpdesk|group|department|manager|colleagues?))"
    r"|for your (?:info\w*|attention|action|review|reference)"
    r"|unten|untenstehend\w*|anbei|weitergeleitet|weiterleitung|zur (?:info|kenntnis)\w*|in rot"
    r"|ci-(?:dessous|après)|plus bas|transfère|transféré|pour info\w*|en rouge|abajo|a continuación|reenví\w+|en rojo"
    r"|sotto|di seguito|inoltro|in rosso|abaixo|encaminh\w+|em vermelho|hieronder|onderstaand\w*|ter info|in het rood"
    r"|nedenfor|nedenstående|herunder|se under|videresend\w*|nedan|vidarebefordra\w*"
    r"|katso alta|alla olev\w+|tiedoksi|poniżej|przekazuję"
    r"|níže|přeposílám|alább\w*|mai jos|aşağıda\w*|παρακάτω|ниже|пересылаю|нижче|למטה|أدناه"
)
UNSPACED_REFERENCE_WORD = "以下|下記|転送|インライン|如下|下面|下方|转发|轉寄|아래|전달|ด้านล่าง"
# In a short note, these hand the mail below to the reader: "Can you take this one?"
HANDOVER_PHRASE = (
    r"(?:take|handle|check|see|read|at|into|got|received|sent|found|help with|deal with|pick|answer|understand)"
    r" th(?:is|ese)|th(?:is|ese) (?:ones?|e-?mails?|mails?|messages?|requests?"
    r"|threads?|came|went|arrived|bounced|is (?:what|the|for))"
    r"|(?:a|the|our|this) (?:customer|client|user|colleague|supplier|vendor)|(?:take|have) a look"
    r"|any (?:ideas?|thoughts)|(?:one for|over to) you|advise|escalat\w+|attached|phishing|scam|spam|suspicious|bounced"
    r"|(?:got|received|had) (?:an?|another|the following) (?:\w+ ){0,2}(?:e-?mail|mail|message|request|complaint)"
    r"|not (?:my|our) (?:area|team|department|queue|job|remit)|not (?:one )?for (?:me|us)|by mistake|misrouted"
    r"|wrong (?:team|department|queue|inbox|mailbox|person)|(?:help|call|contact|answer|tell) (?:her|him|them)"
)
# These may do so too, unless the sender writes about themselves.
HANDOVER_WORD = (
    r"this|these|here|see|look|please|pls|can (?:you|someone)|could you|any(?:one|body)?|(?:for|to) you|yours|advise"
    r"|help|handle|escalat\w+|urgent|another|new|customer|client|user|from|e-?mail|message|request|complaint|ticket"
    r"|attached|one for|thoughts|question"
    r"|bitte|siehe|dies\w*|kunden?|voir|voici|ceci|svp|merci de|favor|esto|ver|cliente|vedi|questo|segue"
    r"|zie|graag|klant|venligst|dette|detta|denne|proszę|prosím|пожалуйста|прошу|см"
)
UNSPACED_HANDOVER_WORD = "お願い|ご確認|ご対応|请|請|부탁"
FIRST_PERSON = "(?-i:I)|my|ich|meine?|je|mon|mi|mio|meu|ik|mijn|jeg|jag"
GREETING = (
    "hi|hello|hey|dear|good (?:morning|afternoon|evening|day)|morning|all|team|hallo|guten (?:tag|morgen|abend)|moin"
    "|liebe[rs]?|sehr geehrte[rs]?|bonjour|bonsoir|salut|ch[eè]re?|hola|buen[oa]s (?:días|tardes)|estimad[oa]s?|ciao"
    "|buongiorno|salve|gentile|olá|oi|bom dia|prezad[oa]s?|hoi|beste|geachte|hej|hei|moi|cześć|dzień dobry|witam|ahoj"
    "|dobrý den|merhaba|привет|здравствуйте|добрый день|你好|您好|こんにちは|안녕하세요"
)

# A sign-off that occurs nowhere but at the end of a message.
FORMAL_SIGN_OFF = (
    "(?:(?:many )?thank(?:s| you) ?(?:and|&|,) ?)?(?:with )?(?:(?:best|kind(?:est)?|warm(?:est)?) )?regards"
    "|(?:with )?(?:best|warm) wishes|(?:yours )?(?:sincerely|faithfully)(?: yours)?|yours truly|all the best|rgds"
    "|respectfully|(?:mit )?(?:freundliche[nm]?|beste[n]?|viele[n]?|liebe[n]?|herzliche[n]?|schöne)"
    " gr(?:ü|ue|u)(?:ß|ss)(?:en?)?|(?:danke und )?gr(?:ü|u)(?:ß|ss)e?|(?:bien |très )?cordialement|cdlt|bien à vous"
    "|amicalement|(?:sincères |meilleures )?salutations(?: distinguées)?|(?:gracias y )?(?:un )?(?:cordial )?saludos?"
    "(?: cordial(?:es)?)?|atentamente|cordialmente|un abrazo|(?:cordiali|distinti) saluti|atenciosamente"
    "|(?:com os )?(?:melhores )?cumprimentos|(?:met )?vriendelijke groet(?:en)?|(?:med )?venn?lig hilsen"
    "|(?:med )?vänliga? hälsning(?:ar)?|ystävällisin terveisin|terveisin|pozdrawiam|z poważaniem|s pozdravem"
    "|üdvözlettel|cu stimă|saygılarımla|με εκτίμηση|с уважением|з повагою"
)
# Words that may also be part of the message, or an item of a list.
INFORMAL_SIGN_OFF = (
    "(?:many )?thanks(?: again| a lot| in advance| so much)?|thank you(?: very much| in advance)?|thx|best|cheers|br"
    "|mfg|lg|vg|danke|vielen dank|merci(?: beaucoup| d['’]avance)?|bonne journée|(?:muchas )?gracias|grazie|saluti"
    "|obrigad[oa]|groet(?:en|jes)?|mvg|mvh|hilsen|спасибо"
)
POSTSCRIPT = (
    r"(?:P\.? ?){1,3}[SD]\b|N\.?B\b|btw\b|(?:post ?script(?:um)?|edit|update|addendum|nachtrag|posdata) ?[:：]|追伸"
    r"|(?:oh,? )?(?:and )?(?:one (?:more|last|other) thing|by the way|(?:I )?(?:almost )?forgot to)|übrigens"
)
CONTACT_LABEL = (
    "tel(?:e(?:phone|fon|foon|fono|fax))?|tél(?:éphone)?|teléfono|tlf|ph(?:one)?|mob(?:ile?|iel)?|móvil|handy|portable"
    "|cell|direct|office|main|fax|ext|e-?mail|mail|web(?:site)?|internet|тел(?:ефон)?|[tmpefwodc]"
)
JOB_TITLE = (
    r"head|manager|director|engineer|officer|president|vp|c[eftio]o|lead|analyst|specialist|consultant|coordinator"
    r"|administrator|assistant|associate|architect|developer|designer|technician|executive|supervisor|representative"
    r"|accountant|founder|owner|partner|professor|department|dept|team|sales|support|marketing|operations|finance"
    r"|\w*leiter(?:in)?|\w*leitung|geschäftsführer(?:in)?|abteilung|vertrieb|einkauf|responsable|direct(?:eur|rice|ora?)"
    r"|ingénieur|chef|jef[ea]|gerente|departamento|responsabile"
)
COMPANY_SUFFIX = (
    r"ltd|limited|inc|llc|llp|plc|corp(?:oration)?|gmbh|ag|kg|s\.?a\.?(?:r\.?l|s)?|s\.?l|s\.?r\.?l|s\.?p\.?a|b\.?v"
    r"|n\.?v|a/s|aps|ab|oy|pty|university|universität|université"
)
COMPANY_REGISTRATION = (
    r"registered (?:in|office)|company (?:no|number|reg\w*)|vat (?:no|number|id)|sitz der gesellschaft|amtsgericht"
    r"|registergericht|handelsregister|geschäftsführ\w+|ust-?id\w*|siret|kvk|cvr"
)
STREET_TYPE = (
    r"street|st|road|rd|avenue|ave|lane|drive|boulevard|blvd|way|square|suite|floor|\w*(?:straße|strasse|str|weg|platz"
    r"|allee|straat|vej|gatan)|rue|calle|avenida|via|rua"
)

# "Sent from my iPhone"
SENT_FROM = (
    "sent (?:from|with|via|using)|get outlook|gesendet (?:von|mit)|von meinem|von unterwegs|diese nachricht wurde von"
    "|outlook für|envoyé (?:de|depuis|à partir|avec)|(?:obtenir|télécharge[rz]) outlook|enviado (?:desde|de|do|con)"
    "|obtener outlook|inviato da|verstuurd vanaf|verzonden (?:vanaf|met)|sendt fra|skickat från|lähetetty|wysłane z"
    "|odesláno z|отправлено [си]з?|发自我的|从我的|從我的|iphoneから|ipadから|나의 i"
)
DEVICE = (
    r"i(?:phone|pad|pod|os)|android|blackberry|samsung|galaxy|huawei|pixel|xperia|nokia|htc|phone|mobile?|tablet"
    r"|handy|unterwegs|móvil|celular|teléfono|portable|outlook|yahoo|gmail|aol|gmx|web\.de|sparrow|superhuman"
    r"|thunderbird|mail"
)
SENT_FROM_WORD = (
    r"my|a|the|for|on|with|from|using|and|by|via|powered|app|device|mobile|cell|\w*phone|tablet|wireless|network|secure"
    r"|e?mail|please|excuse|pardon|any|typos|brevity|meinem|mit|für|gesendet|mon|ma|pour|appareil|mi|meu|para|móvil"
    r"|celular|teléfono|portable|mio|mijn|min|mojego|mého|моего|для|i(?:phone|pad|pod|os)\w*"
)

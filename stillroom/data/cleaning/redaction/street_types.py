"""The words that mark a street name. The strings are alternations that both Python and RE2 can compile."""

from stillroom.data.cleaning.redaction.word_lists import split_words

STREET_TYPES = (
    "street|st|road|rd|lane|ln|avenue|ave|boulevard|blvd|drive|dr|court|ct|close|crescent|cres|place|pl|terrace|way"
    "|square|sq|parkway|pkwy|highway|hwy|circle|cir|gardens|grove|mews|plaza|trail|alley|parade|quay|wharf|broadway"
    "|turnpike|freeway|expressway|causeway|esplanade|marg"
)
"""English street types that need no further evidence."""

_TOPOGRAPHIC_STREET_TYPES = (
    "walk|hill|park|green|rise|vale|pike|ridge|crossing|heights|creek|cove|bend|meadow|valley|village|manor|estate"
    "|landing|harbou?r|hollow|glen|circus|chase|yard|mall|arcade|passage|promenade|brae|wynd|mead|quadrant|stravenue"
    "|haven|shore|spur|canyon|beach|bluff|brook|camp|cape|cliff|corner|crest|crossroad|dale|ferry|ford|forest|fort"
    "|garth|inlet|island|isle|junction|knoll|lodge|mill|motorway|mountain|orchard|oval|pine|prairie|ranch|rapid|river"
    "|shoal|skyway|summit|viaduct|ville|annex|grange|lawn|trl|xing|aly|lake|wood|garden|croft|cottage|bayou|burg"
    "|overpass|underpass|throughway|trafficway|tollway|wall|causey|broadwalk|boardwalk|concourse|gully|copse|spinney"
    "|club|dam|neck|loaf|radial|av|tce|pde|gdns|cresc|hts|expy|fwy|tpke|plz"
)
TECHNICAL_STREET_TYPES = (
    "row|view|gate|loop|path|run|point|pass|field|spring|trace|bridge|common|end|bank|link|fold|side|station|extension"
    "|branch|center|centre|fall|flat|forge|fork|gateway|mission|plain|port|ramp|route|stream|tunnel|vista|well|arch|bay"
    "|dell|down|hall|house|ter|hl|cv|wy|mount|bypass|approach|circuit|track|course|lock|divide"
)
"""Street types that also end technical terms, such as "Access Point"."""
TECHNICAL_MODIFIERS = split_words("""
    access application base binary call class code control data database default desktop device entry error event file
    floating format input internet load logic memory merge message mount network null output query read release remote
    request response search security serial server service stack system table test text time user video virtual web
    wireless write
""")
"""Before one of `TECHNICAL_STREET_TYPES`, these form a technical term."""
AMBIGUOUS_STREET_TYPES = f"{_TOPOGRAPHIC_STREET_TYPES}|{TECHNICAL_STREET_TYPES}"

LEADING_STREET_TYPES = (
    r"(?:grande? )?rue|square|passage|venelle|prom|boul|impasse|imp|rampe|chaussée|parvis|carrefour|montée|parc|sente"
    r"|clos|traverse|villa|cité|sentier|voie|ruelle|résidence|hameau|rond-point|faubourg|esplanade|lotissement|lieu-dit"
    r"|promenade|galerie|porte|pont|cour|avenue|av|avda|boulevard|bd|chemin|allée|quai|cours|route"
    r"|place|calle|avenida|paseo|plaza|camino|travesía|cañada|pasadizo|acceso|callejuela|plazuela|bulevar|calzada|vial"
    r"|carrer|carretera|carrera|ronda|glorieta|pasaje|callejón|cuesta|rambla|urbanización|alameda|via|viale|piazza"
    r"|piazzale|corso|vicolo|largo|strada|contrada|borgo|r[uú]a|travessa|praça|estrada|rodovia|ul|ulica|aleja|al"
    r"|quadra|rotatória|jalan|jl|ул|улиц[аеу]|проспект\w?|пр-т|пер|переул[а-я]{2}|бульвар\w?|шоссе|наб|вул|вулиц[яі]|οδός"
)
FRENCH_STREET_TYPES = "rue|impasse|allée|chemin|quai|avenue|boulevard"
"""The leading street types that, in lowercase and before a proper name, need no house number."""
ENGLISH_HOMOGRAPHS = split_words("""
    square passage villa esplanade promenade via place route al av ul bd plaza avenue boulevard largo camino vial acceso
""")
"""The leading street types that have another common meaning."""

STREET_SUFFIXES = (
    r"stra(?:ß|ss)e|str\.?|weg|gasse|allee|platz|damm|ufer|chaussee|ring|aue|brücke|zeile|steg|graben|markt"
    r"|bogen|werder|winkel|promenade|korso|steig|pfad|straat|laan|plein|gracht|kade|dreef|singel"
    r"|steeg|dijk|gatan?|vägen|väg|gränd|torget|stigen|vej|gade|allé|veien|vegen|katu|kuja|utca|út|caddesi|cad\.|sokak"
    r"|sok\.|sokağı|bulvarı"
)
GERMAN_LANDMARKS = (
    "anger|bach|bahnhof|berg|blick|bruch|busch|dorf|garten|grund|hain|hang|heide|hof|höhe|horst|kamp|kirche|mühle|park"
    "|schanze|schule|siedlung|stege|stieg|teich|th?al|toren|wald|wiesen?|gürtel|halde|weid|quai|lände|insel"
    "|buurt|hoeve|vaart|tuin"
)
"""German and Dutch nouns that end a street name after a preposition, or in a compound that is not in the lexicon."""
GERMAN_PREPOSITIONS = "Am|Im|Beim|Zu[mr]|(?:An|Auf|Bei|Hinter|In|Unter|Vor|Zu) de[mnr]"
GERMAN_LEADING_TYPES = "Kolonie|Siedlung|Kleingartenanlage|Stra(?:ß|ss)e|(?:Platz|Allee) (?:de[rs]|am|vor)"

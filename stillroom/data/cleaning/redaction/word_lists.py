"""Lowercase words that are not personal data, although they occur where a name or a password could."""


def split_words(words: str) -> frozenset[str]:
    """Return the whitespace-separated `words` as a set."""
    return frozenset(words.split())


FUNCTION_WORDS = split_words("""
    a about after again all also am an and any anyone anything are as at be because been before being both but by can
    cannot could did do does each either everyone for from had has have he hello her here hers hey hi him his how
    however i if im in into is it its just me more most must my neither no nobody none nor not nothing now of off ok
    okay on once only or other our out over please same she should since so some someone something still such than
    thank thanks that the their them then there these they this those to too under unless until up us very was we were
    what when where whether which while who why with without would yes yet you your aber auch bitte danke das dem den
    der die ein eine es für hallo ich ihr ist kein mein meine mit nicht oder sie und wir au avec bonjour ce dans des
    du elle est et il je la le les ma merci mon ne nous pas pour que sur un une vous con el en gracias hola las los mi
    muy para pero por se su una yo che ciao grazie il non per sono não olá obrigado uma een het ik niet van voor в и
    на не я это
""")

PASSWORD_STATUS_WORDS = split_words("""
    accepted admin's again authentication auto bad blank bool boolean broken bytes case change changed char command
    correct default denied different disabled done down easy empty enabled enough enter error example expired expires
    fail failed fails failure false field file fine flag forgot forgotten gone good hard hash hashed help hidden
    incorrect input int invalid issue known lock locked long login lost mandatory mismatch missing needed never new
    nil none null object off old option optional permission policy problem prompt protected redacted rejected removed
    required reset right safe saved secure self sent set short shown simple sorry str string strong success successful
    temporary text true type undefined unknown unset updated user username valid value varchar weak working works
    written wrong abgelaufen jetzt falsch gesperrt korrekt richtig vergessen weg faux oublié inválida incorrecta
    errata неверный
""")

BRAND_WORDS = split_words("""
    acer acrobat adobe airbnb aldi alexa alibaba amazon amd amex android angular ansible anthropic apache apple
    arduino asana asus athlon atlassian audi autocad autodesk avast aws azure barclays bing bitbucket blackberry
    bluetooth bosch bose broadcom bugzilla canon canonical celeron centos chatgpt chrome chromebook chromium cisco
    citrix cloudera cloudflare comcast compaq compiz confluence copilot cortana costco datadog debian dell django
    docker dropbox drupal ebay eclipse edubuntu elasticsearch emacs epson ericsson ethernet excel facebook fedex
    fedora figma firefox flink fortinet fujitsu garmin gecko geforce gemini gentoo github gitlab gmail gnome google
    gradle grafana guava hadoop heroku hewlett hitachi honda hotmail huawei hyundai ibm ikea inspiron instagram intel
    intellij intune iphone java javadoc javascript jenkins jetty jira kafka kaspersky kerberos kindle klarna knoppix
    kubernetes kubuntu kyocera lenovo lexmark libreoffice linkedin linksys linux lloyds logitech lubuntu lufthansa
    macbook macintosh mandriva mastercard maven mcafee microsoft mockito monzo motorola mozilla natwest netflix
    netgear netscape netty nginx nike nintendo nissan nokia norton nvidia okta onedrive openai opera oracle outlook
    panasonic paypal pentium philips photoshop playstation postgres powerpoint powershell python qualcomm quickbooks
    radeon realtek redhat redis revit revolut ricoh ryzen safari salesforce samba samsung sandisk santander seagate
    seamonkey sharepoint shopify siemens siri skype slack slackware solaris sony sophos splunk spotify starbucks suse
    symantec synaptic tableau terraform tesco tesla thinkpad thunderbird tomcat toshiba toyota trello twitter uber
    ubuntu unix venmo verizon visa visio vmware vodafone volkswagen walmart webex whatsapp wikipedia windows wordpress
    xbox xeon xerox xiaomi xubuntu yahoo yetus youtube zendesk zookeeper zoom
""")
"""They do not start a name. Those that are also surnames may end one."""

NON_PERSON_PHRASES = frozenset(
    """
    alan turing|ada lovelace|grace hopper|monte carlo|charles schwab|morgan stanley|wells fargo|goldman sachs|john deere
    john lewis|ralph lauren|calvin klein|tommy hilfiger|hugo boss|louis vuitton|harley davidson
    mercedes benz|rolls royce
    aston martin|alfa romeo|walt disney|harry potter|james bond|john doe|jane doe|dr pepper|dr watson|dr web|mr robot
    tim hortons|michael kors|hong kong|kuala lumpur|buenos aires|sri lanka|costa rica|puerto rico|tel aviv|abu dhabi
    palo alto|saudi arabia|sierra leone|lorem ipsum|konica minolta|harman kardon|pitney bowes|jack daniels|johns hopkins
    """.strip()
    .replace("\n    ", "|")
    .split("|")
)

AMBIGUOUS_NAMES = split_words("""
    africa christian columbia mac ada adelaide alexandria apollo april asia athena august aurora austin avro berlin
    bertha camille carolina cassandra chad claude charlotte chelsea china dakota dallas darwin denver devon diego eden
    edison elixir florence france geneva georgia hermes houston hudson hugo india indiana ireland israel jackson jan
    jasmine jordan julia june kent kenya lincoln london madison mar maya may mercedes milan montana newton odin
    orlando paris pascal phoenix pluto roma salvador savannah selena sierra sofia sydney titan travis valencia vera
    verona victoria vienna virginia washington wayland york zeus
""")
"""Names that are also places, months or software. Like common words, they need more evidence."""

NON_NAME_WORDS = split_words("""
    monday tuesday wednesday thursday friday saturday sunday january february march july september october november
    december mon tue tues wed thu thur thurs fri sat feb apr jul aug sep sept oct nov dec christmas easter san santa
    são los las saint st fort mount lake port new north south east west mr mrs ms miss mx dr prof sir madam madame
    monsieur herr frau señor señora dear team support customer user admin administrator everybody folks guys helpdesk
    service sales billing world regards sincerely cheers sorry lol heh hehe haha hmm hmmm ohh ohhh umm yep yup nope
    theres thats whats dont cant ive jesus muslim damen herren zusammen kollegen equipo todos tous english french
    german spanish italian chinese japanese korean russian arabic dutch portuguese polish swedish danish american
    british european indian canadian australian african asian unknown anonymous unassigned
""")

NON_PERSON_NOUNS = split_words("""
    airport algorithm algorithms analysis api app application approximation architecture avenue award bank benchmark
    bridge browser build center centre city classifier client cloud cluster coefficient college company compiler
    conjecture constant corp corporation correction correlation county criterion curve daemon dashboard database
    decomposition desktop diagram disease disorder distance distribution driver dystrophy edition editor effect
    encoding engine equation equations estimator exchange extension filter firmware formula foundation framework
    function gmbh gpu group hall hash hospital hotel hypothesis inc index inequality institute installer integral
    kernel lane law lemma library license limited linux llc loss ltd lymphoma matrix method model module museum
    notation os package palsy paradox park platform plc plot plugin polynomial principle printer pro process protocol
    razor release road router rule sampling sarcoma scale school score sdk search sequence series server shuffle
    simulation software sort square stadium station store street studio suite support syndrome system systems team
    technologies test theorem theory tool toolkit transform tree tumor tumour university version virus
""")
"""A capitalized phrase before one of these is a product, an organization, a place or an eponym."""

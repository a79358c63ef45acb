"""Held-out sentence patterns for benchmarks/redaction.py. They are model-written, and no rule was tuned on them.

To tune a rule on one of them, move it to the tests and write a new one here.
"""

NAME = [
    "{} locked herself out again this morning.",
    "Kindly grant {} read access to the archive.",
    "The headset was meant for {} in Room 12.",
    "Following up on what {} raised last week.",
    "It's {} again, sorry to chase.",
    "Primary account owner - {}",
    "All the best for now\n{}\nLogistics",
    "Nobody except {} can approve this.",
    "Please put {} down as the emergency contact.",
    "I share an office with {} and we both see the error.",
    "Has {} replied yet?",
    "Dear Sir or Madam, I write concerning my tenant {}.",
    "A voicemail was left for {} at 3pm.",
    "Transfer the licence over to {} before she leaves.",
    "Caller gave the name {} and hung up.",
    "@{} can you take a look?",
    "Ticket reassigned ({}).",
    "Love, {}",
    "Without {} we cannot sign the contract.",
    "Warm greetings from {} and the whole office",
    "Der Laptop gehört {} aus dem Einkauf.",
    "Le dossier de {} est incomplet.",
    "Por favor, avisen a {} mañana.",
    "billing_contact={};plan=pro",
]
ADDRESS = [
    "The meter at {} was misread.",
    "Can you redirect the parcel? {} is where I am now.",
    "Pickup: {}",
    "My old flat was {}, if that helps.",
    "They keep billing {} although we left.",
    "Technician needed, {}, ground floor.",
    "The lease for {} ends in May.",
    "Northwind Traders\n{}\nOpen weekdays",
    "I no longer own {}.",
    "Nous sommes au {} depuis lundi.",
]
ID = [
    "For verification, my SSN's {}.",
    "The passport I travelled on ({}) was stolen.",
    "National insurance no: {}",
    "Money left savings account {} overnight.",
    "member_id: {}",
    "The direct debit should come from acct {} instead.",
    "Her driving licence number reads {}.",
    "I gave {} as my tax number.",
    "Mi DNI es {}.",
    "我的账号是{}，请查一下。",
]
CODE = [
    "Is PIN {} too easy to guess?",
    "cvc {}",
    "The app rejects OTP {} every time.",
    "I set the PIN to {} at the branch.",
    "Door code for the server room is {}",
    '{{"pin": "{}"}}',
    "{} was the verification code you sent.",
    "验证码是{}，但是无效。",
]
PASSWORD = [
    "The default password, {}, does not work.",
    "Wifi password is {} if you need it.",
    "spring.datasource.password={}",
    "Username: kiosk\nPassword: {}",
    "He wrote the password {} on a sticky note.",
    "Your new password will be {} until Friday.",
    "PGPASSWORD={} psql -h db2",
    "Mi contraseña es {}",
    "Пароль: {}",
    "docker login -u ci -p {} registry.example.com",
]
TOKEN = [
    "Set-Cookie: remember_me={}; HttpOnly",
    "curl -H 'Cookie: sid={}' https://example.com/",
    "Clicking https://accounts.example.com/recover/{}/ gives a 404.",
    "https://example.org/verify-email?key={}&lang=en",
    "Here's the access token you asked for: {}",
    "WEBHOOK_SECRET={}",
    "Authorization: Token {}",
    "Your invitation: https://team.example.io/invite/{}",
]
PHONE = ["Best to phone {} in the morning.", "Mobile no.: {}", "Could you ring {} instead?", "My new number's {}."]
UNLABELLED = ["Neither {} nor the other one works.", "Entered [{}] twice", "これは{}です", "1. {}"]

TECHNICAL_TEXTS = [
    "Microsoft Teams and Final Cut Pro both crash after the update.",
    "Use the Levenberg Marquardt algorithm with a Huber loss.",
    "She was diagnosed with Crohn's disease last year.",
    "Please renew our Affinity Designer and Corel Painter licences.",
    "The Fourier transform of the Dirac comb is wrong in the docs.",
    "Can I top up with Google Pay or Western Union?",
    "Apache Kafka lost its connection to Amazon Aurora.",
    "Node 22.11.0 and Chrome 131.0.6778.85 are affected.",
    "Our Brother Laser printer jams on tray 2.",
    "opt::pass::Inliner::run took 3000 ms",
    "Invoice 5520917744 lists 3 Kingston Fury modules.",
    "The password field ignores UTF-8 input on Windows 11.",
    "Pin the dashboard to the top, like in 2023.",
    "The tokenizer emits token 50256 twice.",
    "Is Active Directory in sync with Entra?",
    "The Runge Kutta method is unstable here.",
    "I opened it in Notepad and in Paint Shop Pro.",
    "Error 1603 Fatal Error During Installation",
    "We compared Naive Bayes with Random Forest.",
    "The Nest Thermostat in Building 7 is offline.",
]
"""Nothing in these is personal data."""

"""Finds people's names in scripts without capital letters, by honorifics, introductions and field labels."""

import re

from stillroom.data.cleaning.redaction.lexicon import WordFlag, get_word_flags
from stillroom.data.cleaning.redaction.name_cues import is_correspondence
from stillroom.data.cleaning.redaction.spans import RedactionRule, Spans

_HAN = r"[\u3400-\u9fff々]"
_CHINESE_SURNAME = (
    "(?:欧阳|司马|诸葛|上官|[王李张張刘劉陈陳杨楊黄黃赵趙吴吳周徐孙孫马馬朱胡郭何高林罗羅郑鄭梁谢謝宋唐许許韩韓冯馮邓鄧曹彭曾肖萧蕭田董袁潘于蒋蔣"
    "蔡余杜叶葉程苏蘇魏吕呂丁任沈姚卢盧姜崔钟鍾谭譚陆陸汪范金石廖贾賈夏韦付傅方白邹孟熊秦邱江尹薛闫阎段雷侯龙史陶黎贺顾毛郝龚邵万钱严覃武戴莫孔"
    "向汤洪赖賴庄莊游柯詹施温康乔易文倪章鲁葛俞聂])"
)
_CHINESE_GIVEN_NAME = rf"(?:(?![的是在和与跟说了请们吗呢吧或把给到已也都]){_HAN})"
_CHINESE_BOUNDARY = (
    r"(?=[^\u3400-\u9fff]|\Z|[的是在和与跟说了请吗或把给已也来打于]|反[映馈]|表示|先生|女士|处理|负责|联系|确认"
    r"|无法|要求|想|今天|昨天)"
)
_CHINESE_TITLE = "先生|女士|小姐|老师|老師|经理|經理|医生|主任|师傅|同学|,? ?[您你]好"
_CHINESE_NAME = re.compile(
    r"(?:我叫|名字[是叫]|姓名[是为]?|名叫|联系人[是为]?|聯絡人|收件人[是为]?|持卡人|负责人[是为]?|申请人"
    rf"|户名)[: \t]{{0,3}}"
    rf"({_CHINESE_GIVEN_NAME}{{2,4}}?(?:·{_HAN}{{1,6}})?{_CHINESE_BOUNDARY}|{_CHINESE_GIVEN_NAME}{{2,3}})"
    r"|(?:我是|这是|客户|客戶|顾客|用户|同事|员工|经理|联系|聯絡|请找|转给|交给|发给|寄给|通知|尊敬的"
    rf"|亲爱的|[您你]好|谢谢|感谢|此致|部的?)[:, \n]{{0,2}}"
    rf"({_CHINESE_SURNAME}{_CHINESE_GIVEN_NAME}{{1,2}}?){_CHINESE_BOUNDARY}"
    rf"|({_CHINESE_SURNAME}{_CHINESE_GIVEN_NAME}{{0,2}}?)(?:{_CHINESE_TITLE})"
)

_JAPANESE_CHARACTER = r"[\u3400-\u9fff々ァ-ヺー・]"
_JAPANESE_NAME = rf"{_JAPANESE_CHARACTER}{{1,12}}+(?: {_JAPANESE_CHARACTER}{{1,8}}+)?"
_JAPANESE_SURNAMES = (
    "佐藤|鈴木|高橋|田中|伊藤|渡辺|渡邊|山本|中村|小林|加藤|吉田|山田|佐々木|山口|松本|井上|木村|斎藤|斉藤"
    "|清水|山崎|池田|橋本|阿部|石川|山下|中島"
    "|石井|小川|前田|岡田|長谷川|藤田|後藤|近藤|村上|遠藤|青木|坂本|福田|太田|西村|藤井|金子|岡本|藤原"
    "|中野|三浦|原田|中川|松田|竹内|小野|田村"
    "|中山|和田|石田|森田|上田|内田|柴田|酒井|宮崎|横山|高木|安藤|宮本|大野|小島|谷口|今井|工藤|高田|増田"
    "|丸山|杉山|村田|大塚|新井|小山|平野"
)
_JAPANESE_NAME_IN_CONTEXT = re.compile(
    rf"(?:氏名|名前|担当者?名?|顧客名|依頼者|申請者|宛名)(?:[:\t] ?|は,? ?)({_JAPANESE_NAME}"
    rf"(?:[ぁ-ゖ]{{2,4}}(?=\s|\Z)(?<!です))?)"
    rf"|(?<!{_JAPANESE_CHARACTER})((?:(?![様氏殿君]){_JAPANESE_CHARACTER}){{1,12}}+(?: (?:"
    rf"(?![様氏殿君]){_JAPANESE_CHARACTER}){{1,8}}+)?) ?"
    r"(?:様(?![々子式])|さま|さん|[氏殿](?=[ぁ-ゖ\n]|\Z|, ?[ぁ-ゖ])|くん|ちゃん|と申します|と(?:言|い)います)"
    rf"|((?:{_JAPANESE_SURNAMES})(?: ?(?:(?![県市区町駅様氏殿]|[部課社]長){_HAN}){{1,3}}+)?+)(?![県市区町駅])"
)

_KOREAN_NAME = (
    "[김이박최정강조윤장임한오서신권황안송전홍유류고문양손배백허남심노"
    "하곽성차주우구민진지엄채원천방공현함변염여추도소석선설마길나][가-힣]{2}"
)
_KOREAN_NAME_IN_CONTEXT = re.compile(
    r"(?:이름|성명|성함|담당자|고객명|예금주|수령인)(?:[:\t] ?|[은는] )([가-힣]{2,4}?)(?=입니다|이에요|예요"
    r"|이고|이며|[^가-힣]|\Z)"
    rf"|(?<![가-힣])({_KOREAN_NAME})(?= ?(?:님|씨|고객|과장|대리|부장|팀장|차장|사원|선생|드림|올림)|이?라고 합니다)"
    rf"|(?:저는|안녕하세요[,.]?|팀의?|고객) ({_KOREAN_NAME})(?=입니다|이에요|예요|[이가은는] )"
)
_NON_NAMES = re.compile(
    "什么.*|不.*|方[式法案面向便]|高[级峰效]|任[何务]?|程[序度]|周[期末一二三四五]|金[额融]|余额|于.*|向.*|文[件档字]"
    "|付[款费]|[许許]可|马上|谢谢?|白[天名].?|[万石]"
    "|.*(?:[客皆仕同模多各者奥神異一]|疲れ?|苦労|世話|担当|ユーザー?|メーカー|会社|業者|[部課社店]長"
    "|[父母兄姉娘子赤]|彼)"
    "|고객.|선생.|담당자|사용자|관리자|여러분|신입.|.*[은는을를의에]"
)
_MAX_PASSAGE_GAP = 8
_EAST_ASIAN_CHARACTERS = "々\u3041-\u9fff\uac00-\ud7a3"
_EAST_ASIAN_PASSAGE = re.compile(
    f"[{_EAST_ASIAN_CHARACTERS}](?:[^{_EAST_ASIAN_CHARACTERS}]{{0,{_MAX_PASSAGE_GAP}}}+[{_EAST_ASIAN_CHARACTERS}])*+"
)


def find_east_asian_names(text: str, start: int, end: int) -> Spans:
    """Yield the Chinese, Japanese and Korean names in `text[start:end]`, skipping passages in other scripts."""
    for passage in _EAST_ASIAN_PASSAGE.finditer(text, start, end):
        yield from _find_names_in_passage(text, passage.start(), min(end, passage.end() + _MAX_PASSAGE_GAP))


def _find_names_in_passage(text: str, start: int, end: int) -> Spans:
    for pattern in (_CHINESE_NAME, _JAPANESE_NAME_IN_CONTEXT, _KOREAN_NAME_IN_CONTEXT):
        for match in pattern.finditer(text, start, end):
            group = match.lastindex or 0
            if match[0].startswith("名叫") and not is_correspondence(text, *match.span()):  # It also occurs in prose.
                continue
            is_given_name = len(match[group]) == 3 and get_word_flags(match[group][1:]) & WordFlag.GIVEN_NAME
            if is_given_name or not _NON_NAMES.fullmatch(match[group]):
                yield match.span(group)


_LETTERS = r"[\u05d0-\u05ea\u0621-\u0652\u066e-\u06d3\u0900-\u0963\u0e01-\u0e4e]{2,20}+"
_INTRODUCTIONS = (
    r"اسمي|إسمي|الاسم:|اسم العميل:?|السيدة?|الأستاذة?|عزيزي|عزيزتي|نام من|اسم من|آقای|خانم|שמי|קוראים לי"
    r"|שם:|मेरा नाम|नाम:"
    r"|श्रीमती|श्री|ผมชื่อ|ฉันชื่อ|ชื่อ:"
)
_WEAK_CUES = (
    r"أنا|انا|مرحبا|شكرا|تحياتي|العميلة?|الزميلة?|مع|إلى|من|שלום|היי|תודה|בברכה|אני|הלקוחה?|नमस्ते|मैं"
    r"|प्रिय|ग्राहक|धन्यवाद"
)
_SPACED_NAME = re.compile(
    rf"(?<![^\s,.:(\u0e01-\u0e4e])(?:(?P<introduction>{_INTRODUCTIONS})|{_WEAK_CUES})(?:,?\s|(?<=[:อ]))"
    rf"(?=(?P<words>{_LETTERS}(?: {_LETTERS}){{0,3}}))"
)
_WORDS_AFTER_NAME = re.compile(r"و.{2,}|من|في|لدي|عندي|لا|هو|هي|است|هستم|ו.{2,}|יש|לא|है|हूँ|हूं|और|जी|ครับ|ค่ะ")


def find_introduced_names(text: str, start: int, end: int) -> Spans:
    """Yield the Arabic, Persian, Hebrew, Hindi and Thai names that follow a cue in `text[start:end]`."""
    for match in _SPACED_NAME.finditer(text, start, end):
        words = match["words"].split(" ")
        is_listed = [bool(get_word_flags(word) & (WordFlag.GIVEN_NAME | WordFlag.SURNAME)) for word in words]
        is_preposition = match[0].strip() in ("مع", "إلى", "من")
        if not match["introduction"] and not all(is_listed[: 2 if is_preposition else 1]):
            continue
        word_count = 1
        while word_count < len(words) and (
            is_listed[word_count] or (word_count == 1 and not _WORDS_AFTER_NAME.fullmatch(words[1]))
        ):
            word_count += 1
        yield match.start("words"), match.start("words") + len(" ".join(words[:word_count]))


RULES = [
    RedactionRule("NAME", r"[\x{3041}-\x{9fff}\x{ac00}-\x{d7a3}]", find_east_asian_names, is_per_line=False),
    RedactionRule("NAME", r"[\x{5d0}-\x{6d3}\x{900}-\x{963}\x{e01}-\x{e4e}]", find_introduced_names, is_per_line=False),
]

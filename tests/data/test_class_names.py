import pytest

from vpt_pipeline.data.class_names import get_class_prompts, has_semantic_name, is_catch_all


@pytest.mark.parametrize(
    "names",
    [
        "01 02",
        "CAT-A01 CAT-A02",
        "CAT-A01 DOG-B17",
        "AA AB AC",
        "AA BB",
        "sku_7 sku_19",
        "工单A1 工单A2",
        "QX ZP KT WV JR MB",
        "LABEL_0 LABEL_1",
        "ClassS ClassT",
        "Topic12 Topic15",
        "cluster0 cluster1 cluster2",
        "item07 item12",
        "dept101 dept205",
        "01 2 B3",
        "类别一 类别二",
        "A类 B类",
    ],
)
def test_codes_are_not_semantic_names(names):
    assert not any(has_semantic_name(dict.fromkeys(names.split(), "")))


@pytest.mark.parametrize(
    "names",
    [
        "车,5G手机",
        "HR,IT,PR",
        "NBA,NFL,golf",
        "cat,car,dog",
        "1星,2星",
        "1 star,2 stars",
        "PS5,MP3 players,toys",
        "FOOD,TECH,GAME,AUTO,NEWS,ARTS",
        "添加受益人,删除受益人",
        "满意,不满意",
        "cat,bat",
        "A股,B股",
        "一星,五星",
        "cats,types",
    ],
)
def test_short_words_and_words_with_digits_are_not_codes(names):
    assert all(has_semantic_name(dict.fromkeys(names.split(","), "")))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("PlayMusic,addToPlaylist,PDFExport,exportPDF", "Play Music,add To Playlist,PDF Export,export PDF"),
        ("book_flight,add-to-playlist,alarm.set,售后_退款", "book flight,add to playlist,alarm set,售后 退款"),
        ("CATS,DOGS", "cats,dogs"),
        ("BOOK_FLIGHT,PLAY_MUSIC,NBA", "book flight,play music,NBA"),
        ("Windows7,Windows10,Windows11", "Windows 7,Windows 10,Windows 11"),
        ("Windows10,Android12,iPhone15", "Windows 10,Android 12,iPhone 15"),
    ],
)
def test_identifiers_are_split_into_words(names, expected):
    classes = dict.fromkeys(names.split(","), "")
    assert get_class_prompts(classes) == expected.split(",")
    assert all(has_semantic_name(classes))


@pytest.mark.parametrize(
    "names",
    ["iPhone,NBA,5G手机,C++,macOS,WiFi,MP3,e-mail,Node.js,YouTube videos", "NASA,FIFA,golf", "LABEL_0,LABEL_1"],
)
def test_brand_names_acronyms_and_codes_are_not_split(names):
    assert get_class_prompts(dict.fromkeys(names.split(","), "")) == names.split(",")


def test_description_replaces_a_name_that_may_be_a_code():
    assert get_class_prompts({"Windows10": "the old system", "Windows11": ""}) == ["the old system", "Windows 11"]


def test_description_does_not_replace_a_semantic_name():
    assert get_class_prompts({"01": "体育新闻", "财经": "钱的事"}) == ["体育新闻", "财经"]


@pytest.mark.parametrize("name", ["其他", "其它问题", "以上都不是", "Other", "none_of_the_above", "Misc."])
def test_catch_all_names_are_detected(name):
    assert is_catch_all(name)


@pytest.mark.parametrize("name", ["其他费用", "医学/其他", "other drivers", "mother", "无情绪", "none"])
def test_specific_names_are_not_catch_all(name):
    assert not is_catch_all(name)

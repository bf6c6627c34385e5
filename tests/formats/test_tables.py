"""Tables as people save them give what clean ones give, or a message that names the cause."""

import csv
import io
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import qrgame
from qrgame.formats.dates import standard_periods
from qrgame.formats.history import read_rewards
from qrgame.formats.records import read_held_out, read_records
from qrgame.formats.tables import read_table
from qrgame.game.names import as_text, tidy
from qrgame.game.records import Records
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import InputError
from tests.support.truth import reference

VISITS = """visitor,period,site
v1,2024-03-04,Mill Pond
v1,2024-03-04,Café Marsh
v2,2024-03-04,
v2,2024-03-11,Mill Pond
v2,2024-03-11,Mill Pond
v1,2024-03-18,Wood
"""
REWARDS = "period,site,reward\n2024-03-04,Mill Pond,1.5\n2024-03-18,Wood,1200.25\n"
FILES = ("rewards", "closed", "features", "sites")
POSTED = [[0, 1.5, 0], [0, 0, 0], [0, 0, 1200.25]]


@pytest.fixture
def read(tmp_path):
    def read(visits=VISITS, **options):
        tables = {name: options.pop(name) for name in FILES if name in options}
        for name, text in {"visits": visits, **tables}.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        paths = {name: tmp_path / name for name in tables}
        return read_records(tmp_path / "visits", **options, **paths)

    return read


def test_visits_become_one_set_for_each_visitor_and_period(read):
    records = read(rewards=REWARDS)
    assert records.sites == ("Café Marsh", "Mill Pond", "Wood")
    assert records.sets.astype(int).tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert records.visitors.tolist() == [0, 0, 1, 1]
    assert records.periods.tolist() == [0, 2, 0, 1]
    assert records.rewards.tolist() == POSTED
    assert records.notes == ("Periods with no rewards, which count as zero: '2024-03-11'.",)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + REWARDS.replace("\n", "\r\n"),
        REWARDS.encode("utf-16"),
        "Week,Wood,Mill Pond,Notes\n2024-03-04,,1.5,wet\n2024-03-18,1200.25,0,\n",
        'period,"Site","Reward\n(points)"\n' + REWARDS.partition("\n")[2],
        REWARDS.replace("reward", "reward,on_top_of").replace("1.5", "4,-2.5"),
        "Spring points\n\n" + REWARDS.upper() + ",,\n\n",
        "sep=;\nReward;Site;Week;\n1,5;mill  pond;04.03.2024;\n1.200,25;Wood;18.03.2024;\n",
        'period\tsite\tpoints\n3/4/2024\tMill Pond\t1.5\n3/18/2024\tWood\t"1,200.25"\n',
        'period, site, reward\n4 March 2024, Mill Pond, 1.5\n"Mar 18, 2024", Wood, 1200.25',
        "period;site;reward\n4/3/24;Mill Pond;1.5\n18/3/24;Wood;1200.25\n" + REWARDS,
        "period,site,reward\n2024-03-04 00:00:00,Mill Pond,1.5"
        "period,site,reward,label\n2024-03-18,Wood,1200.25,W\n2024-03-25,Wood,9,W\n",
    ],
)
def test_spellings_of_one_history(read, text):
    assert read(rewards=text).rewards.tolist() == POSTED


@pytest.mark.parametrize(
    ("table", "text", "cause"),
    [
        ("rewards", "period,site,reward\n04/03/2024,Wood,1\n", "2024-03-04 or 2024-04-03"),
        ("rewards", "period,site,reward\nweek 1,Wood,1\n", "no visits have the period 'week 1'"),
        ("rewards", REWARDS + "2024-03-12,Wood,1\n", "line 4.*a Tuesday"),
        ("rewards", REWARDS + "2024-03-11,Mill Pnod,1\n", "did you mean 'Mill Pond'"),
        ("rewards", REWARDS + "2024-03-18,Wood,1\n", "a different reward"),
        ("rewards", REWARDS + '2024-03-11,Wood,"1,234"\n', "1.234 or 1234"),
        ("rewards", REWARDS + "2024-03-11,Wood,1,5\n", "line 4: more cells"),
        ("rewards", REWARDS + "2024-03-11,Wood,nan\n", "not a plain number"),
        ("visits", VISITS.replace("Café", '"Café'), "line 3: a double quote"),
        ("visits", VISITS + "v3,2024-03-18,NA\n", "is 'NA' a site"),
        ("visits", b"\x81\x8d\x00", "not text"),
        ("visits", 'visitor,period,site,note\na,1,x,"big\nb,1,y,\nc,1,x,6"\n', "line 2: a double"),
        ("visits", 'visitor\tweek\tsite\tn\na\t1\tx\t"big\nb\t1\ty\t6" eel', "line 2: a double"),
        ("visits", "visitor,date,site\nv,46118,a\n", "'46118' is not a date"),
        ("visits", "visitor,period,site,count\nv,1,a,3\nv,1,b,\n", "line 3: the count ''"),
        ("visits", "visitor,period,place,count,hours\nv,1,a,3,2\n", "'place' holds text"),
        ("visits", 'visitor, period, site, n\na, 1, x, "big\nb, 1, y, eel"\n', "line 2: a double"),
        ("visits", "visitor,date,site\nv,7 Apr,a\n", "'7 Apr' is not a date"),
        ("visits", "visitor,month,day,site\nv,4,7,a\nv,5,7,b\n", "more than one month"),
        ("visits", "visitor,year,week,site\nv,2025,7,a\nv,2026,7,b\n", "more than one year"),
        ("visits", 'visitor,week,site\nu,1,a\nv,1,b\nw,1,"a, b"\n', "line 4: is 'a, b' a site"),
        ("visits", "visitor,week,a,b,age\nu,1,1,0,34\nv,1,0,1,51\n", "'age' never does"),
        ("rewards", "period;site;reward\n4 Mar 2024;Wood;1.200\n", "1.2 or 1200"),
        ("rewards", "period,site,reward\n4 Mar 2024,Wood,1.200\n11 Mar 2024,Wood,80", "or 1200"),
        ("rewards", "period,site,prize\n2024-03-04,Wood,1\n", "no column is called reward"),
        ("sites", 'site\n"Wood\nField"\n', "line 2: a double quote"),
        ("closed", "period,site\n2024-03-18,Wood\n", "line 2: this site has visits"),
        ("closed", "period,site\nweek 2,Wood\n", "no visits have the period 'week 2'"),
        ("visits", VISITS.replace("visitor", "who") + VISITS, "line 8: the lines above"),
        ("visits", "v0;2024-03-04;Wood\n" + VISITS, "line 2: the lines above"),
        ("visits", "visitor,period,site\nu,1,a\nwho,period,site\n", "line 3: .* like a header"),
        ("rewards", "period,Wood,Mill Pond\n2024-03-11,1,2\n" + REWARDS, "the lines above"),
        ("rewards", "site,reward\nWood,4\n" + REWARDS, "the lines above"),
        ("visits", ("v0,2024-03-04,Wood\n" + VISITS).replace(",", ", "), "the lines above"),
        ("sites", "place\n" + "Moor\n" * 40 + "site\nWood\n", "the lines above"),
        ("visits", "visitor,week,site,Available?\nu,1,a,yes\nv,1,a,no\n", "'Available.*--closed"),
        ("visits", "visitor,week,site\nAl,1,a\nAl | Bo,1,b\n", r"line 3: is 'Al \| Bo' a visitor"),
        ("visits", "visitor,week,site\nAl,1,a\nBo,1,a\nAl;Bo,1,b\n", "several visitors"),
        ("visits", VISITS + "NA,2024-03-18,Wood\n", "line 8: is 'NA' a visitor"),
        ("visits", VISITS + "4.00012E+15,2024-03-18,Wood\n", "lost its last digits"),
        ("visits", VISITS + "v3,2024-03-18,#REF!\n", "line 8: the site '#REF!' is a spread"),
        ("sites", "site,name\nWood,#N/A\n", "line 2: the label '#N/A'"),
        ("visits", "Submission ID,Location ID,Location,Date\n", "one person's export"),
        ("visits", "who,period,site\n", "no header line"),
        ("features", "site,area\nWood,1\nMill Pond,2\n", "no features for 'Café Marsh'"),
        ("features", "site,area\nWood,1\nMill Pond,2\nCafé Marsh,3\nTotal,6\n", "a total"),
        ("sites", "site,rewardable\nWood,perhaps\n", "yes or no"),
        ("sites", "site\nWood\nwood\n", "same site is on line 2"),
    ],
)
def test_faults_are_named(read, table, text, cause):
    with pytest.raises(InputError, match=cause):
        read(**{table: text})


def test_a_slip_in_one_period_is_an_error_but_a_future_period_is_not(read):
    visits = "visitor,period,site\nv,week 1,a\nv,week 2,b\n"
    history = "period,site,reward\nWeek 1,a,1\n{},b,2\n"
    assert read(visits, rewards=history.format("week 3")).rewards.tolist() == [[1, 0], [0, 0]]
    with pytest.raises(InputError, match="did you mean 'week 2'"):
        read(visits, rewards=history.format("W02"))


def test_a_site_list_adds_and_flags_unvisited_sites(read):
    records = read(
        sites="site,name,lat,lon,rewardable\nField,Far field,42.1,-76.2,yes\nwood,,,,no\n",
        features="site,area,kind\nWood,4,x\nField,2,y\nMill Pond,3,x\nCafé Marsh,1,x\nMoor,9,y\n",
    )
    assert records.sites == ("Café Marsh", "Field", "Mill Pond", "Wood")
    assert records.details.unvisited == [False, True, False, False]
    assert records.details.rewardable == [True, True, True, False]
    assert records.details.latitude == [None, 42.1, None, None]
    assert (records.feature_names, records.features.tolist()) == (("area",), [[1, 2, 3, 4]])


def test_filters_on_a_plain_table(read):
    assert read(top=1, rewards=REWARDS).sites == ("Mill Pond",)
    assert read(since="11 March 2024").period_names == ("2024-03-11", "2024-03-18")
    with pytest.raises(InputError, match="no visit to any site is left"):
        read(since="2030-01-01", rewards=REWARDS)


def test_held_out_visits_line_up():
    folder = reference("real/recreation")
    records = read_records(folder / "visits.csv", rewards=folder / "rewards.csv")
    held_out = read_held_out(folder / "visits-test.csv", records, folder / "rewards.csv")
    assert (records.sets.shape, held_out.sets.shape) == ((1600, 17), (400, 17))
    assert held_out.sets[0, records.sites.index("camping")]
    assert (held_out.rewards < 0).all()


@settings(max_examples=40)
@given(
    st.dates(date(1990, 1, 1), date(2060, 1, 1)),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%a %d %B %Y", "%d-%b-%y"]),
)
def test_a_month_of_weeks_is_read_in_any_spelling(first, spelling):
    days = [first + timedelta(7 * week) for week in range(5)]
    periods = standard_periods([day.strftime(spelling) for day in days], "file")
    assert list(periods.values()) == [str(day) for day in days]


@settings(max_examples=60)
@given(st.lists(st.text("=+-@'\",;ab1é ", min_size=1).map(tidy).filter(bool), min_size=1))
def test_names_that_we_write_are_no_formulas_and_read_back(tmp_path_factory, names):
    text = io.StringIO()
    csv.writer(text).writerows([["period", "site"], *(["1", as_text(name)] for name in names)])
    path = tmp_path_factory.getbasetemp() / "names.csv"
    path.write_bytes(text.getvalue().encode())
    assert not any(as_text(name)[0] in "=+-@" for name in names)
    assert read_table(path, "period", "site").columns["site"] == names


def test_records_from_arrays_keep_no_visitor_id():
    records = Records([[0, 1], [1, 1], [0, 0]], visitors=["b7", "a3", "b7"], rewards=np.eye(3, 2))
    assert (records.visitors.tolist(), records.periods.tolist()) == ([1, 0, 1], [0, 1, 2])
    for keys in ({"periods": [0, 5], "rewards": [[0, 0]]}, {"sites": "aa"}, {"features": [[1]]}):
        with pytest.raises(InputError):
            Records([[0, 1], [1, 1]], **keys)
    with pytest.raises(InputError, match="only 0 and 1"):
        Records([[0, 2]])


def same(one, other):
    keys = ("sites", "period_names", "sets", "visitors", "periods", "rewards", "closed")
    return all(np.array_equal(getattr(one, key), getattr(other, key)) for key in keys)


WIDE = """Visitor,Week,Wood,Mill Pond,Café Marsh,Notes
v1,2024-03-04,,x,2,windy
v2,2024-03-04,0,no,,
v2,2024-03-11,,TRUE,0,
v1,2024-03-18,1,,,
"""


def long_table(column, yes, no):
    went = {tuple(line.split(",")) for line in VISITS.splitlines()[1:]}
    rows = {(*row[:2], site) for row in went for site in ("Wood", "Mill Pond", "Café Marsh")}
    lines = (",".join([*row, yes if row in went else no]) for row in sorted(rows))
    return "\n".join([f"visitor,period,site,{column}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        VISITS.encode("cp1252"),
        VISITS.replace("v1", "V1", 1)
        .replace("v2", "v2 ", 1)
        .replace("Pond\nv1,2024-03-18", "Pond.\nv1,2024-03-18"),
        VISITS.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        VISITS.replace("\n", "\r"),
        VISITS.replace("period", "When seen"),
        VISITS.replace("site", 'site,"note\n(free text)"'),
        VISITS.replace("site", "site,note").replace(
            "Wood", 'Wood,"geese, ducks, a 6"" eel,\nrain"'
        ),
        VISITS.replace("site", "site,note").replace("Wood", "Wood," + "long " * 50_000),
        long_table("chosen", "1", "0"),
        long_table("Visited", "x", ""),
        long_table("count", "3", "0.0"),
        long_table("Visited? (Y/N)", "Y", "N"),
        long_table("is_chosen", "1", "0"),
        long_table("Number of visits", "2", "0"),
        "Spring survey, north, 2024\nSaved:,2024-04-01\n\nWho,When,Where\n" + VISITS,
        VISITS.replace("site", "site,available").replace("\nv", ",1\nv").replace(",1", "", 1)[:-1]
        + ",1",
        VISITS.replace("Wood", "\x1b[31mWo\x07od\x1b[0m"),
        WIDE.replace(",1,", ",1.0,").replace(",0,no", ",0.0,no"),
        WIDE.replace("Visitor", "ID,Time,Visitor").replace("\nv", "\n7,09:30,v"),
    ],
    ids=range(19),
)
def test_spellings_of_the_same_visits(read, text):
    assert same(read(text), read())


def test_codes_that_differ_in_case_are_different_visitors(read):
    assert len(read("visitor,period,site\na0Bc,1,x\na0bC,1,x\nAnn,1,x\nANN,1,x\n").sets) == 3


def test_names_that_only_look_like_lists_are_visitors(read):
    assert len(read('visitor,week,site\nJo,1,x\n"Smith, Jo",1,x\nauth|7,1,x\n').sets) == 3


def test_several_files_are_each_read_in_their_own_way(read, tmp_path):
    files = {
        "v1": "\n".join(VISITS.splitlines()[:4]).encode("utf-8-sig"),
        "v2": "Who;Week;Café Marsh;Wood;Mill Pond\nV2;11.03.2024;;;x\nv1;18.03.2024;;x;".encode(
            "cp1252"
        ),
        "r1": b"period,site,reward\n4 Mar 2024,Mill Pond,1.5\n",
        "r2": b"site;points;week\nWood;1.200,25;18/03/2024\n",
        "c1": b"period,site\n",
        "c2": b"site,period\nWood,2024-03-11\n",
        "clash": b"period,site,reward\n2024-03-04,Mill Pond,2\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    v1, v2, r1, r2, c1, c2, clash = (tmp_path / name for name in files)
    options = {"closed": (c1, c2), "columns": {"visitor": "Who"}}
    joined = read_records([v1, v2], rewards=[r1, str(r2)], **options)
    assert same(joined, read(rewards=REWARDS, closed=files["c2"]))
    with pytest.raises(InputError, match=r"r1, line 2: another line"):
        read_records([v1, v2], rewards=[r2, r1, clash], **options)
    v2.write_text("visitor,period,site\nv,round 1,Wood\n")
    v1.write_text(VISITS.replace("period", "date"))
    with pytest.raises(InputError, match="'round 1' is none"):
        read_records([v1, v2])


def test_other_headers_are_mapped(read):
    form = "Timestamp,Name,Location\n" + VISITS.partition("\n")[2].replace(
        "v1,2024-03-04", "3/5/2024 7:10:00 PM,v1"
    )
    form = form.replace("v2,2024-03-04", "3/10/2024 23:59,v2").replace(
        "v2,2024-03-11", "3/11/2024 0:01,v2"
    )
    form = form.replace("v1,2024-03-18", "3/24/2024 9:00,v1")
    columns = {"visitor": "name", "site": "Location"}
    rewards = REWARDS.replace("site", "Location")
    assert same(read(form, rewards=rewards, columns=columns), read(rewards=REWARDS))
    with pytest.raises(InputError, match="--column"):
        read(form)
    with pytest.raises(InputError, match="no column is called 'Went'"):
        read(columns={"chosen": "Went"})
    with pytest.raises(InputError, match="if 'went' says which"):
        read(long_table("went", "1", "0"))
    assert same(read(long_table("went", "1", "0"), columns={"chosen": "went"}), read())


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Points")
    for row in [["Spring"], [], ["Week", "Site", "Points"], [datetime(2024, 3, 4), 12, 1.234]]:
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    table = read_table(path, "period", "site", "reward")
    assert standard_periods(table.text("period"), path).popitem()[1] == "2024-03-04"
    assert (table.text("site"), table.numbers("reward"), table.lines) == (["12"], [1.234], [4])
    sheet.append([date(2024, 3, 11), 12, "#DIV/0!"])
    book.save(path)
    with pytest.raises(InputError, match="sheet 'Points', line 5: the reward '#DIV/0!'"):
        read_table(path, "site").numbers("reward", blank=0)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="Points Copy"):
        read_table(path, "site")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="as a workbook"):
        read_table(path, "site")


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_cell_belongs_to_each_cell_that_it_covers(tmp_path):
    rows = [["visitor", "site"], ["Al", "Wood"], ["Bo"], ["Cy", "Pond"]]
    path = workbook(tmp_path / "book.xlsx", rows, "B2:B3")
    assert read_table(path, "site").text("site") == ["Wood", "Wood", "Pond"]
    rows = [["Points for 2026"], ["period", "a", "b", "c"], [1, 7], [2, 1, 2, 3]]
    workbook(path, rows, "A1:D1", "B3:C3")
    assert read_rewards(path, {}).numbers("reward").tolist() == [7, 1, 7, 2, 0, 3]


def test_long_numbers_in_a_workbook_stay_apart(tmp_path):
    rows = [["visitor", "period", "site"], *([5100_0000_0000_0000 + k, 1, "a"] for k in range(4))]
    assert len(read_records(workbook(tmp_path / "book.xlsx", rows)).sets) == 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["Bo", 1, "=C2"], "the formula in cell C3 has no stored value"),
        (["#N/A", 1, "a"], "line 3: the visitor '#N/A' is a spreadsheet's error"),
        (["Bo", "#VALUE!", "a"], "line 3: the period '#VALUE!'"),
        ([1.23e17, 1, "a"], "has lost its last digits"),
    ],
)
def test_a_cell_whose_value_is_unknown_is_named(tmp_path, row, cause):
    rows = [["visitor", "period", "site"], ["Al", 1, "a"], row]
    with pytest.raises(InputError, match=cause):
        read_records(workbook(tmp_path / "book.xlsx", rows))


def test_a_number_too_large_for_its_format(tmp_path):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, 2e9).number_format = "[h]:mm:ss"
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="too large for its format"):
        read_records(tmp_path / "book.xlsx")


@pytest.mark.parametrize(
    ("merged", "way"), [("Title", "columns"), ("Al", "rows"), ("a", "columns")]
)
def test_only_a_title_may_be_merged_in_ods(tmp_path, merged, way):
    def cell(text):
        span = f' table:number-{way}-spanned="2"' if text == merged else ""
        opening = f'<table:table-cell office:value-type="string"{span}>'
        return f"{opening}<text:p>{text}</text:p></table:table-cell>"

    rows = [["Title"], ["visitor", "site"], ["Al", "a"]]
    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "book.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<table:table table:name="S">{body}</table:table>')
    if merged == "Title":
        assert read_table(path, "site").text("site") == ["a"]
    else:
        with pytest.raises(InputError, match="has merged cells"):
            read_table(path, "site")


def test_a_zipped_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("points/r.csv", REWARDS)
        archive.writestr("__MACOSX/points/._r.csv", "junk")
    assert read_table(tmp_path / "a.zip", "site").text("site") == ["Mill Pond", "Wood"]


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(["Café", "Ö", "½ mile", "Ærø", "Bob\u2019s", "5°N", "a"]), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_small_files_in_each_of_excels_encodings(tmp_path_factory, names, encoding):
    path = tmp_path_factory.getbasetemp() / "sites.csv"
    path.write_bytes("".join(f"{name};;;;\r\n" for name in ["site", *names]).encode(encoding))
    assert read_table(path, "site").text("site") == names


def daily(first, count, column="date", time=""):
    """One visitor goes to a on every day, so each set stands for a period."""
    days = (date.fromisoformat(first) + timedelta(k) for k in range(count))
    return f"visitor,{column},site\n" + "".join(f"v,{day}{time},a\n" for day in days)


def history(*periods):
    return "period,site,reward\n" + "".join(f"{day},a,{k}\n" for k, day in enumerate(periods, 1))


@pytest.mark.parametrize("column", ["date", "period", "week", "Seen on"])
@pytest.mark.parametrize("time", ["", " 23:59", "T06:30:00.5+02:00", " 7:05 pm", " 9am", " 9.30"])
@pytest.mark.parametrize(
    ("starts", "periods", "posted"),
    [
        (["2026-04-08", "2026-04-22"], "04-01 04-08 04-15 04-22 04-29 05-06", [0, 1, 0, 2, 0, 0]),
        (["2026-04-06", "2026-04-20", "2026-05-04"], "04-06 04-20 05-04", [1, 2, 3]),
        (["2026-04-06", "2026-04-16", "2026-04-28"], "04-06 04-16 04-28", [1, 2, 3]),
        (["2026-04-01", "2026-05-01"], "04-01 05-01", [1, 2]),
        (["May 2026"], "04-01 05-01", [0, 1]),
    ],
)
def test_dated_visits_fall_into_the_periods_of_the_rewards(
    read, column, time, starts, periods, posted
):
    records = read(daily("2026-04-06", 31, column, time), rewards=history(*starts))
    assert records.period_names == tuple(f"2026-{day}" for day in periods.split())
    assert records.rewards.ravel().tolist() == posted
    assert "as the rewards are" in records.notes[0]


def test_sparse_dates_are_periods_if_the_rewards_share_them(read):
    visits = "visitor,period,site\nv,2026-04-06,a\nv,2026-04-15,a\nv,2026-04-28,a\n"
    weeks = history("2026-04-06", "2026-04-13")
    with pytest.raises(InputError, match=r"line 3: '2026-04-13' is a Monday.*--group-by week"):
        read(visits, rewards=weeks)
    weekly = read(visits, rewards=weeks, group_by="week")
    assert same(weekly, read(visits.replace("period", "date"), rewards=weeks))
    assert weekly.period_names == ("2026-04-06", "2026-04-13", "2026-04-27")
    assert weekly.rewards.ravel().tolist() == [1, 2, 0]
    rounds = read(visits, rewards=history("2026-04-06", "2026-04-28"))
    assert rounds.rewards.ravel().tolist() == [1, 0, 2]


def test_grouping_without_rewards(read):
    visits = daily("2026-03-28", 5)
    assert read(visits).period_names == ("2026-03-23", "2026-03-30")
    assert read(visits).notes == ("Visits are grouped by date into weeks that start on Monday.",)
    assert read(visits, group_by="month").period_names == ("2026-03-01", "2026-04-01")
    assert len(read(visits, group_by="day").sets) == 5
    assert same(
        read(daily("2026-03-28", 5, "seen_on"), columns={"period": "seen_on"}), read(visits)
    )
    assert len(read(daily("2026-03-28", 5, "period")).sets) == 5
    assert len(read(daily("2026-03-28", 5, "period", " 09:15")).sets) == 2


def test_dates_serve_where_the_periods_beside_them_cannot(read):
    visits = "visitor,{},Seen,site\nv,{},2026-04-07,a\nv,{},2026-04-14,a\n"
    weeks, numbered = ("2026-04-06", "2026-04-13"), visits.format("week", 15, 16)
    assert read(visits.format("Day", "Tue", "Tue")).period_names == weeks
    assert read(numbered).period_names == ("15", "16")
    assert read(numbered, rewards=history(*weeks)).rewards.tolist() == [[1], [2]]
    assert read(numbered, week_start="tue").period_names == ("2026-04-07", "2026-04-14")


def test_reading_keeps_to_the_time_limit(read):
    with time_limit(1e-9), pytest.raises(qrgame.OutOfTime):
        read(VISITS + VISITS.partition("\n")[2] * 2000)


def test_a_week_start_is_never_ignored(read):
    assert read(week_start="sunday").period_names == ("2024-03-03", "2024-03-10", "2024-03-17")
    for visits, options, cause in [
        (VISITS, {"rewards": REWARDS}, "Sunday: the rewards are for weeks that start on Monday"),
        (VISITS, {"group_by": "month"}, "no meaning"),
        ("visitor,period,site\nv,w1,a\n", {}, "'w1' is not a date"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(visits, week_start="sunday", **options)


def test_days_get_their_weeks_rewards_and_months_cannot(read):
    visits, rewards = daily("2026-04-11", 4), history("2026-04-06", "2026-04-13")
    assert read(visits, rewards=rewards, group_by="day").rewards.ravel().tolist() == [1, 1, 2, 2]
    with pytest.raises(InputError, match="cannot be grouped into months"):
        read(visits, rewards=rewards, group_by="month")
    with pytest.raises(InputError, match="line 5: '2026-04-28' is a Tuesday"):
        read(visits, rewards=history("2026-04-06", "2026-04-13", "2026-04-20", "2026-04-28"))


@pytest.mark.parametrize(
    "labels",
    [
        ("week 2", "week 10"),
        ("March", "April"),
        ("Dec 2025", "Jan 2026", "February 2026"),
    ],
)
def test_periods_are_in_time_order(read, labels):
    rows = "".join(f"v,{label},a\n" for label in reversed(labels))
    assert read("visitor,period,site\n" + rows).period_names == labels


def test_closures(read, tmp_path):
    closed = "period,site\n11 Mar 2024,wood\n2024-03-04,Wood\n2024-04-01,Wood\n"
    records = read(closed=closed)
    assert records.closed.astype(int).tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    again = read_held_out(
        tmp_path / "visits", records, closed=tmp_path / "closed", until="2020-01-01"
    )
    assert same(again, records)
    by_day = read(closed="date,site\n2024-03-13,Wood\n2024-03-20,Wood\n")
    assert by_day.closed[:, 2].tolist() == [False, True, False]
    assert "count as open: 1" in by_day.notes[0]
    assert read(closed="period,site\n").closed is read(closed="").closed is None


def test_pandas_objects_are_matched_by_label():
    sets = pd.DataFrame([[1, 0, 0], [0, 1, 1]], ["r", "s"], list("abc"))
    weeks = pd.to_datetime(["2026-04-06", "2026-04-13"])
    records = Records(
        sets,
        visitors=pd.Series({"s": "Al", "r": "Bo"}),
        periods=pd.Series({"s": weeks[0], "r": weeks[1]}),
        rewards=pd.DataFrame([[3, 1, 2], [6, 4, 5]], weeks, list("cab")),
        closed=pd.DataFrame([[True, False, False], [False] * 3], weeks[::-1], list("bca")),
        features=pd.DataFrame({"area": {"c": 9, "b": 8, "a": 7}}),
    )
    assert (records.sites, records.period_names) == (tuple("abc"), ("2026-04-06", "2026-04-13"))
    assert records.visitors.tolist() == records.periods.tolist() == [1, 0]
    assert records.rewards.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert np.argwhere(records.closed).tolist() == [[1, 1]]
    assert (records.feature_names, records.features.tolist()) == (("area",), [[7, 8, 9]])
    assert Records(sets, sites=list("cab")).sets[0].tolist() == [False, True, False]
    own = Records(sets, rewards=pd.DataFrame([[1] * 3, [2] * 3], ["s", "r"], list("abc")))
    assert own.rewards[own.periods, 0].tolist() == [2, 1]
    assert Records(sets, rewards=pd.Series({"c": 3, "a": 1, "b": 2})).rewards.tolist() == [
        [1, 2, 3]
    ]
    named = Records(sets, periods=["week 10", "week 9"])
    assert (named.period_names, named.periods.tolist()) == (("week 9", "week 10"), [1, 0])
    with pytest.raises(InputError, match="rewards: unknown label 'd'"):
        Records(sets, rewards=pd.Series({"d": 3, "a": 1, "b": 2}))


def test_records_from_other_forms():
    row, sites = pd.Series({"b": 2, "a": 1}), ["a", "b"]
    for form in [row], dict(row), sparse.csr_array([[1, 2]]):
        assert Records([[0, 1]], sites=sites, rewards=form).rewards.tolist() == [[1, 2]]
    for form in [row], row, {"area": row}:
        assert Records([[0, 1]], sites=sites, features=form).features.tolist() == [[1, 2]]
    assert Records(sparse.csr_array([[0, 1]])).sets.tolist() == [[False, True]]
    details = pd.DataFrame({"label": ["B", "A"]}, ["b", "a"])
    assert Records([[0, 1]], sites=sites, details=details).details.label == ["A", "B"]
    for visitors in [None, "Al"], [np.nan, 1], pd.array([None, "Al"]):
        with pytest.raises(InputError, match="visitors: each row needs one"):
            Records(np.eye(2), visitors=visitors)
    for periods in pd.Series(["week 1", None]), pd.to_datetime(["2026-04-06", None]):
        with pytest.raises(InputError, match="periods: each row needs one"):
            Records(np.eye(2), periods=periods)


def test_the_reference_faults():
    folder = reference("faults")
    stamped = read_records(folder / "time-stamps.csv")
    assert (len(stamped.sets), stamped.sets.sum()) == (48, 88)
    assert read_records(folder / "chosen.csv").sets.mean(axis=0).tolist() == [
        0.45,
        0.225,
        0.125,
        0.1,
    ]
    assert len(read_records(folder / "wrapped-header.csv").sets) == 2
    with pytest.raises(InputError, match="line 2: a double quote"):
        read_records(folder / "stray-quotes.tsv")
    with pytest.raises(InputError, match=r"1\.2 or 1200"):
        read_table(folder / "thousands.csv", "site", "reward").numbers("reward")
    records = read_records(folder / "daily-visits.csv", rewards=folder / "daily-rewards.csv")
    assert records.rewards.any(axis=1).all()

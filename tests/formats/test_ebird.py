"""Simulated files in eBird's layout, with the quirks of real downloads."""

import csv
import gzip
import io
import tarfile
import zipfile

import openpyxl
import pytest

from qrgame.formats.records import read_records
from qrgame.runtime.errors import InputError

HEADER = (
    "COMMON NAME|COUNTY CODE|LOCALITY|LOCALITY ID|LOCALITY TYPE|LATITUDE|LONGITUDE|"
    "OBSERVATION DATE|OBSERVER ID|GROUP IDENTIFIER|TRIP COMMENTS"
)
COLUMNS = HEADER.split("|")
ROWS = [
    'Mallard|US-NY-109|"Mill Pond|L1|H|42.4|-76.5|2024-03-04|obsr71|G1|a lone " quote',
    'Teal|US-NY-109|"Mill Pond|L1|H|42.4|-76.5|2024-03-04|obsr71|G1|tabs\tin\tcomments',
    'Mallard|US-NY-109|"Mill Pond|L1|H|42.4|-76.5|2024-03-04|obsr72|G1|',
    "Robin|US-NY-109|Secret Yard|L999|P|42.987|-76.987|2024-03-05|obsr71||",
    "Robin|US-NY-109|Secret Yard|L999|P|42.987|-76.987|2024-03-26|obsr73||",
    "Teal|US-NY-109|Marsh|L2|H|42.5|-76.6|2024-03-10|obsr71||",
    "Teal|US-NY-011|Lake|L3|H|42.7|-76.7|2024-03-11|obsr72||",
]


@pytest.fixture
def download(tmp_path):
    def write(rows=ROWS, columns=COLUMNS):
        table = [dict(zip(COLUMNS, row.split("|"), strict=True)) for row in rows]
        lines = [columns, *([row[name] for name in columns] for row in table)]
        (tmp_path / "ebd.txt").write_text("".join("\t".join(cells) + "\t\n" for cells in lines))
        return tmp_path / "ebd.txt"

    return write


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[1:], COLUMNS[::-1]])
def test_observers_weeks_at_hotspots(download, columns):
    records = read_records(download(columns=columns))
    assert records.sites == ("L1", "L2", "L3")
    assert records.details.label == ['"Mill Pond', "Marsh", "Lake"]
    assert records.details.longitude == [-76.5, -76.6, -76.7]
    assert records.period_names == ("2024-03-04", "2024-03-11")
    assert records.sets.astype(int).tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_filters(download):
    path = download()
    assert read_records(path, county=["us-ny-011"]).sites == ("L3",)
    assert read_records(path, since="2024-03-05", until="2024-03-10").sites == ("L2",)
    assert read_records(path, top=1).sets.tolist() == [[True], [True]]
    assert read_records(path, week_start="Sun").period_names == ("2024-03-03", "2024-03-10")
    assert "L999" in read_records(path, personal=True).sites
    with pytest.raises(InputError, match="US-NY-000"):
        read_records(path, county=["US-NY-000"])


def test_downloads_of_two_counties_are_joined(download, tmp_path):
    first = download(ROWS[:-1]).rename(tmp_path / "first.txt")
    paths = [first, download(ROWS[-1:], COLUMNS[::-1])]
    assert_as_plain(read_records(paths, county=["US-NY-011", "US-NY-109"]))


def test_no_home_or_observer_gets_through_another_table(download, tmp_path):
    (tmp_path / "r.csv").write_text("period,site,reward\n4 Mar 2024,L999,5\n4 Mar 2024,Marsh,2\n")
    (tmp_path / "f.csv").write_text("site,area\nL1,1\nL2,2\nL3,3\nL999,4\n")
    records = read_records(download(), rewards=tmp_path / "r.csv", features=tmp_path / "f.csv")
    assert records.rewards.tolist() == [[0, 2, 0], [0, 0, 0]]
    assert not any(word in repr(vars(records)) for word in ("L999", "Secret", "987", "obsr"))


def test_an_error_quotes_no_cell(download):
    with pytest.raises(InputError, match=r"line 2: OBSERVATION DATE is not YYYY-MM-DD$"):
        read_records(download([ROWS[3].replace("2024-03-05", "obsr71")]))


def test_listed_sites_are_kept_and_without_a_type_nothing_else_is(download, tmp_path):
    (tmp_path / "s.csv").write_text("site,name\nL999,Town green\n")
    listed = read_records(download(), sites=tmp_path / "s.csv", top=1)
    assert listed.details.label == ['"Mill Pond', "Town green"]
    untyped = download(columns=[name for name in COLUMNS if name != "LOCALITY TYPE"])
    assert read_records(untyped, sites=tmp_path / "s.csv").sites == ("L999",)
    with pytest.raises(InputError, match="no LOCALITY TYPE"):
        read_records(untyped)


def test_rewards_for_weeks_that_start_on_another_day(download, tmp_path):
    (tmp_path / "r.csv").write_text("period,site,reward\n2024-03-09,L2,5\n")
    with pytest.raises(InputError, match=r"Monday.*Saturday"):
        read_records(download(), rewards=tmp_path / "r.csv", week_start="monday")
    records = read_records(download(), rewards=tmp_path / "r.csv")
    assert records.rewards.tolist() == [[0, 0, 0], [0, 5, 0]]


def test_a_compressed_download_with_a_broken_line(download, tmp_path):
    (tmp_path / "ebd.txt.gz").write_bytes(gzip.compress(download().read_bytes() + b"Teal\xff\tUS"))
    records = read_records(tmp_path / "ebd.txt.gz")
    assert len(records.sets) == 3
    assert "eBird rows left out: 1 that are cut short." in records.notes


def delivered(path, files):
    files = {"terms_of_use.txt": b"Terms", "BCRCodes.txt": b"BCR CODE\tBCR NAME"} | files
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def assert_as_plain(records):
    assert records.sets.astype(int).tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 1]]
    assert records.details.label[1:] == ["Marsh", "Lake"]
    assert not any(word in repr(vars(records)) for word in ("L999", "Secret", "987", "obsr"))


@pytest.mark.parametrize("name", ["ebd.zip", "ebd.tar", "ebd.tar.gz"])
def test_an_archive_as_delivered_and_damaged(download, tmp_path, name):
    files = {
        "ebd_US-NY_relMar-2024_unvetted.txt": download(ROWS[:1]).read_bytes(),
        "ebd_US-NY_relMar-2024.txt.gz": gzip.compress(download().read_bytes()),
    }
    path = delivered(tmp_path / name, files)
    assert_as_plain(read_records(path))
    whole = path.read_bytes()
    end = len(whole.rstrip(b"\0")) - (330 if name == "ebd.zip" else 50)
    for damaged in (whole[:end], whole[:end] + b"??" + whole[end + 2 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="the archive is damaged"):
            read_records(path)


def test_one_species_is_not_all_birding_unless_the_checklists_come_too(download, tmp_path):
    teal = download([row for row in ROWS if row.startswith("Teal")]).read_bytes()
    files = {"ebd_gnwtea_smp.txt": teal}
    assert "not all birding" in read_records(delivered(tmp_path / "a.zip", files)).notes[-1]
    files["ebd_gnwtea_smp_sampling.txt"] = download(columns=COLUMNS[1:]).read_bytes()
    records = read_records(delivered(tmp_path / "a.zip", files))
    assert_as_plain(records)
    assert "birding" not in str(records.notes + read_records(download()).notes)


@pytest.mark.parametrize("form", ["write.csv", "write.table", "auk", "cp1252", "utf-16", "xlsx"])
def test_a_download_saved_again(tmp_path, form):
    rows = [
        row.replace("42.7|", "NA|").replace('"Mill Pond', 'Étang "A"').split("|") for row in ROWS
    ]
    path, names = tmp_path / f"ebd.{form}", [name.replace(" ", ".") for name in COLUMNS]
    text, numbered = io.StringIO(), [[k, *row] for k, row in enumerate(rows, 1)]
    if form == "write.csv":
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows([["", *names], *numbered])
    elif form == "write.table":
        style = {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"}
        csv.writer(text, delimiter="\t", **style).writerows([names, *numbered])
    else:
        csv.writer(text).writerows([[name.lower().replace(" ", "_") for name in COLUMNS], *rows])
    path.write_bytes(text.getvalue().encode(form if form in ("cp1252", "utf-16") else "utf-8"))
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in [COLUMNS, *rows]:
            book.active.append(row)
        book.save(path)
    assert_as_plain(records := read_records(path))
    assert records.details.label[0] == 'Étang "A"'

import html
import re

from pipelines.exports.report import write_report
from tests.fixtures import format_1
from tests.fixtures.parsed_catalog import HTML_INJECTION


def test_report_is_self_contained_and_escapes_image_ids(output, tmp_path):
    write_report(output, str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert HTML_INJECTION not in page
    assert html.unescape(page).count(HTML_INJECTION) == 4  # a gallery card, a failure and two queue entries
    assert set(re.findall(r'(?:src|href)="([^#]\w*)', page)) == {"data"}


def test_report_of_an_empty_catalog_shows_zero_images(empty_output, tmp_path):
    write_report(empty_output, str(tmp_path / "report.html"))
    assert "<b>0</b>images" in (tmp_path / "report.html").read_text()


def test_report_of_format_1_tables_counts_unmeasured_images(tmp_path):
    changes = [
        format_1.make_change("a", 0, 0, uri=str(tmp_path / "deleted.jpg")),
        format_1.make_change("b", 1, 1, "failed"),
    ]
    for item in changes[0]["items"]:
        item["color_hex"] = "#102030"
    format_1.write_tables(tmp_path / "tables", changes)
    write_report(str(tmp_path / "tables"), str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert page.count("an earlier release parsed them: 1 images") == 2
    findings = re.findall(r'class="finding">([^<]*)', page)
    assert findings == ["Cannot be read", "Cause: corrupt", "Under 500 pixels"]

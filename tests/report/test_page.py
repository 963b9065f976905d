from traitcast.report.page import ReportPage


def test_warning_shows_parameter_as_escaped_code(tmp_path):
    page = ReportPage("title", "headline", warnings=["Omit `sumstats` or `<b>`."])
    page.write_html(tmp_path / "report.html")
    expected = "Omit <code>sumstats</code> or <code>&lt;b&gt;</code>."
    assert expected in (tmp_path / "report.html").read_text("utf-8")

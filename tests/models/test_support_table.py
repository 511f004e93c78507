from tests.models.support_table import PAGE, current_page


def test_the_manuals_table_of_families_is_current():
    assert PAGE.read_text() == current_page(), "Run python -m tests.models.support_table"

from vpt_pipeline.tables.cells import make_unique_names, rename_conflicting_columns


def test_column_renaming_makes_a_linear_number_of_comparisons():
    comparisons = []

    class CountingName(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    names = [CountingName(f"c{index}") for index in range(500)] + [CountingName("c0")] * 500
    assert len(set(rename_conflicting_columns(make_unique_names(names), ["c1"]))) == 1000
    assert len(comparisons) < 10 * len(names)

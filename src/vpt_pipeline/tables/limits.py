"""Size limits on input tables. docs/tables.md lists them."""

MAX_COLUMNS = 16_384  # Excel's limit
MAX_CELL_LENGTH = 2**24  # characters in a cell or line of a delimited file; bytes in a cell of a workbook
MAX_TEXT_LENGTH = 1_000_000  # characters in one text or label
MAX_JSON_DEPTH = 100

# A labelled table is held in memory.
MAX_LABELLED_ROWS = 200_000
MAX_LABELLED_CHARACTERS = 250_000_000  # in all texts and labels

# calamine allocates every cell of a sheet's used range, and copies a shared string into each cell that refers to it.
MAX_WORKBOOK_BYTES = 2 * 10**9  # uncompressed
MAX_WORKBOOK_TEXT_BYTES = 500 * 10**6
MAX_WORKBOOK_CELLS = 100_000_000
MAX_SPARSE_CELLS = 20_000_000  # applies if the fraction of cells with a value is below MIN_DENSITY
MIN_DENSITY = 0.1
MAX_COLUMN_GAP = 256  # consecutive empty columns
MAX_ROW_GAP = 10_000  # consecutive empty rows that count as blank texts in a single-column sheet

"""Store a sweep's results in results/sweeps/, and bring the pages' tables up to date."""

import re
import sys
from pathlib import Path

import published
import refresh
import tables
from compile_cookbook import UsageError

if __name__ == "__main__":
    names = r"recipes|xla|accuracy|gpu|doctor|torch-\d[\w.]*"
    if len(sys.argv) != 3 or not re.fullmatch(names, sys.argv[1]):
        usage = "usage: scripts/publish recipes|xla|accuracy|gpu|doctor|torch-VERSION DIR"
        print(usage, file=sys.stderr)
        sys.exit(2)
    try:
        print(f"Stored {published.store(sys.argv[1], Path(sys.argv[2]))}")
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    tables.update_pages()
    refresh.update_leads()

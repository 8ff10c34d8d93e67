"""Store a sweep's results in results/sweeps/, and bring the pages' tables up to date."""

import re
import sys
from pathlib import Path

import one_gpu_table
import published
import refresh
import tables
from compile_cookbook import UsageError

if __name__ == "__main__":
    names = r"recipes|xla|accuracy|gpu|doctor|one-gpu|torch-\d[\w.]*"
    if len(sys.argv) != 3 or not re.fullmatch(names, sys.argv[1]):
        usage = "usage: scripts/publish recipes|xla|accuracy|gpu|doctor|one-gpu|torch-VERSION DIR"
        print(usage, file=sys.stderr)
        sys.exit(2)
    try:
        name, folder = sys.argv[1], Path(sys.argv[2])
        stored = one_gpu_table.store(folder) if name == "one-gpu" else published.store(name, folder)
        print(f"Stored {stored}")
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    tables.update_pages()
    refresh.update_leads()

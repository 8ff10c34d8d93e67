"""The sentences of a report. The judge gives only kinds and facts, and these modules word them."""

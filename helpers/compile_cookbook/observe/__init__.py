"""Inside a rank: write down what each step computed and which compiled code ran."""

"""What is derived from records: session graphs, behaviour graphs, chain verdicts, run state. No I/O."""

from straywatch.cli.main import main

main(prog_name="straywatch")

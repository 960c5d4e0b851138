from fairslice.cli import main

main(prog_name="fairslice")

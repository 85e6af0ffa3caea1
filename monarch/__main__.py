from monarch.cli import main

main(prog_name="monarch")

from partialpool.cli.main import main

main()

from alexserve.cli.main import main

main()

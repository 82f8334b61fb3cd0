from alexserve.cli import main

main()

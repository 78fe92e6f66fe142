from phcsyncd.cli import main

main()

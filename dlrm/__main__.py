from dlrm.cli import main

main()

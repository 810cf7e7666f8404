from dsclip.cli import main

main()

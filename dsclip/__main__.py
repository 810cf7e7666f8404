from dsclip.commands.main import main

main()

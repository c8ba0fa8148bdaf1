from actline.cli.app import main

main()

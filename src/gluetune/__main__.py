from gluetune.cli import main

main()

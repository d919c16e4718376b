from fastdecode.cli import main

main()

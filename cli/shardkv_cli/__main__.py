from shardkv_cli.main import main

main()

from tensorkeep._cli import main

main()

from mlxrunner.cli import main

main()

from benchmarks.estimators.small_k import main

main()

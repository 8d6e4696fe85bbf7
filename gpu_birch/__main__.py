from gpu_birch.cli import main

main(prog_name="gpu-birch")

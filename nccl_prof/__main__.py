from nccl_prof.commands.app import main

main()

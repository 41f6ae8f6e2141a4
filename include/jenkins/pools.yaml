# Jenkins agent pools. Times are in seconds. docs/jenkins.md lists every key.
# A build that fits several pools goes to the first one with room, so list the cheapest first.
pools:
  cpu:
    labels: [cpu, linux]
    launch_template: cpu-agent
    role: jenkins-agent
    max_agents: 10
    executors: 2
    warm_agents: 1
    min_queue_age: 10
    idle_timeout: 120
    instance_types: [c6i.xlarge, c5.xlarge]
    market: spot-then-on-demand

  gpu:
    labels: [gpu, linux]
    launch_template: gpu-agent
    role: jenkins-agent
    max_agents: 4
    min_queue_age: 10
    idle_timeout: 120

  windows:
    labels: [windows]
    launch_template: windows-agent
    role: jenkins-agent
    max_agents: 2
    os: windows
    startup_timeout: 1800

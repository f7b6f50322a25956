// Plays 100 actions at 50 Hz, for a robot that stands still and sees grey. Usage: control_loop URL
#include <cstdlib>
#include <iostream>
#include <qi/controller.hpp>
#include <thread>

int main(int argc, char** argv) try {
    qi::Server server;
    if (argc > 1) server.url = argv[1];
    if (const char* key = std::getenv("QI_API_KEY")) server.api_key = key;

    const qi::Metadata metadata = qi::Client(server).metadata();
    const std::vector<std::uint8_t> frame(480 * 640 * 3, 128);
    qi::Controller controller(server, qi::Pacing{50}, [&](qi::Observation& observation) {
        for (const qi::Input& input : metadata.inputs) {
            if (input.is_camera()) observation.image(input.key, frame, 480, 640);
        }
        observation.text("prompt", "pick up the cup");
    });

    std::vector<double> state(metadata.state_dim), action(metadata.action_dim);
    auto tick = std::chrono::steady_clock::now();
    while (controller.report().actions < 100 && controller.status() != qi::Status::refused) {
        if (controller.next_action(state, action)) std::cout << "play " << action[0] << " ...\n";
        std::this_thread::sleep_until(tick += std::chrono::milliseconds(20));
    }
    return controller.status() == qi::Status::refused;
} catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
}

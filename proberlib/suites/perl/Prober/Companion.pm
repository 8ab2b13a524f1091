# The program as it runs beside the server of one block. companion.py is the other side, and describes the steps.
package Prober::Companion;

# Before any of our own variables exists. As under Test::Nginx, the code can use $block, $name and $ServRoot.
sub run_section {
    package Test::Nginx::Util;
    my ($block, $name) = ($_[0], $_[0]->name);
    eval $block->${ \$_[1] } // '';
    die "its section `$_[1]`: $@" if $@;
}

use strict;
use warnings;

use Prober::Output;

sub accompany {
    my ($block, $helper) = @_;
    run_section($block, 'post_setup_server_root');
    Prober::Output::emit({ step => 'set up' });
    readline $Prober::Output::CHANNEL or exit;
    run_section($block, 'init');
    $helper->($block, 0, 0);
    Prober::Output::emit({ step => 'no requests' });
    exit;
}

# This is what $RunTestHelper starts out as. Where Test::Nginx would send the requests, proberlib sends them.
sub await_requests {
    my ($block) = @_;
    Prober::Output::emit({ step => 'requests', sections => $block->sections });
    local $/ = "\n";
    while (my $question = readline $Prober::Output::CHANNEL) {
        my ($section, $query) = split ' ', $question;
        my $reply = $block->$section->(pack 'H*', $query // '');
        Prober::Output::emit({ step => 'reply', reply => $reply });
    }
    exit;
}

1;
